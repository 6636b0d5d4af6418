// The smaller parts of the page, each drawn from its part of `/status`.

const CAUSES = {
  new: "not seen lately",
  evicted: "more cache would help",
  elsewhere: "another worker had it",
  stale: "the index was wrong",
  partial_block: "the prompt's end",
  unknown: "no count was given",
};
const SHOWN_REVISIONS = 3;
const SHOWN_USAGE = 12;
const points = (share) => `${+(100 * share).toFixed(1)} points`;
const GATES = {
  error_rate: ["Error rate, new minus old", points],
  ttft_ratio: ["Time to first token, new over old", (ratio) => `${+ratio.toFixed(2)} times`],
  hit_rate_drop: ["Hit rate, old minus new", points],
};

function showFigures({ stats, workers, history, service }) {
  const now = history.at(-1) ?? {};
  const ready = workers.filter((worker) => worker.state === "ready").length;
  const exact = workers.filter((worker) => worker.index === "exact").length;
  const observed = stats.observed?.cache_aware_hit_rate;
  const basis = `of ${short(stats.counted_tokens)} counted tokens${observed == null ? "" : `; cache_aware: ${percent(observed)}`}`;
  const p90 = now.ttft_p90_s == null ? "no stream has ended" : `p50 of streams; p90 ${seconds(now.ttft_p90_s)}`;
  const figure = (title, value, note) => el("div.card.figure", {}, el("h2", {}, title), el("b", {}, value), quiet(note));
  show(
    "figures",
    figure("Hit rate since start", percent(stats.hit_rate), basis),
    figure("First token, last 20 s", seconds(now.ttft_p50_s), p90),
    figure("Served, last minute", short(service.served), `${short(service.failed)} failed, ${short(service.refused)} refused`),
    figure("In flight now", whole(sum(workers.map((worker) => worker.in_flight))), `${whole(stats.queue_length)} more in the queue`),
    figure("Workers ready", `${whole(ready)} of ${whole(workers.length)}`, `${whole(exact)} with an exact index`),
  );
}

function showCauses({ stats }) {
  const missed = stats.prompt_tokens - stats.cached_tokens;
  const row = ([cause, meaning]) => {
    const tokens = stats.missed_tokens[cause];
    const label = el("span", {}, `${spaced(cause)} `, quiet(meaning));
    return el(tokens ? "div.cause" : "div.cause.none", {}, label, bar(tokens / missed, cause), el("span", {}, short(tokens)));
  };
  show("missed", `${short(missed)} since start`);
  show("causes", Object.entries(CAUSES).map(row));
}

const fact = (label, value) => el("div.row", {}, el("span", {}, label), value);

/** `usage` is null while it cannot be read. */
function showUsage(usage) {
  const rows = (usage ?? []).toSorted((a, b) => b.prompt_tokens - a.prompt_tokens).slice(0, SHOWN_USAGE);
  const count = (field) => (row) => whole(row[field]);
  const columns = [
    ["Tenant", (row) => named(row.tenant ?? NONE)],
    ["Model", (row) => named(row.model ?? NONE)],
    ["Requests", count("requests"), "number"],
    ["Prompt tokens", count("prompt_tokens"), "number"],
    ["Cached", cachedShare],
    ["Output tokens", count("output_tokens"), "number"],
    ["Estimated requests", count("estimated_requests"), "number"],
    ["Over a limit", count("rate_limited_requests"), "number"],
  ];
  const part = usage?.length > rows.length ? `The ${rows.length} largest of ${whole(usage.length)}. ` : "";
  show("usage-note", `${part}All routers, since usage was first kept`);
  showCard("usage", usage === null ? [empty("It cannot be read while Redis fails.")] : rows.length ? [table(columns, rows)] : []);
}

function showConversations({ stats }) {
  const known = Object.entries(stats.conversations).filter(([, each]) => each.cache_demand_ratio != null && each.needed_tokens);
  const row = ([model, { resident, paused, cache_demand_ratio: demand }]) => [
    fact(model, pill(`${whole(paused)} paused`, paused ? "warn" : "quiet")),
    el("p.quiet", {}, `${whole(resident)} are running or expected back. All need ${percent(demand)} of the cache.`),
  ];
  showCard("conversations", known.flatMap(row));
}

function showMoved({ stats: { splits }, workers }) {
  const total = (field) => sum(workers.map((worker) => worker.load?.[field] ?? 0));
  const requests = Object.entries(splits).map(([result, count]) => `${whole(count)} ${result}`);
  const copies = `${whole(total("copies"))} copies of ${short(total("copy_tokens"))} tokens, ${whole(total("failed_copies"))} failed`;
  const lines = [
    requests.length > 0 && `Prefill: ${requests.join(", ")}, since this router started.`,
    workers.some((worker) => worker.copies) && `Prefixes: ${copies}, since the workers started.`,
  ];
  showCard("moved", lines.filter(Boolean).map((line) => el("p", {}, line)));
}

function showWeights({ weights, at }) {
  const state = (each) => (each.held ? pill(`held for ${duration(at - each.held_since)}`, "warn") : pill("serving", "good"));
  const label = (each) => [each.model ?? "The model", " ", quiet(each.version ?? "")];
  showCard("weights", weights.filter((each) => each.held || each.version).map((each) => fact(label(each), state(each))));
}

function showPins({ pins }) {
  const row = (pin) => {
    const count = pill(`${pin.actual} of ${pin.replicas} workers`, pin.actual < pin.replicas ? "warn" : "good");
    const facts = [
      pin.tokens && `${whole(pin.tokens)} tokens`,
      pin.best_effort && `kept warm, ${percent(pin.residency)} cached`,
      pin.expires_in_s != null && `ends in ${duration(pin.expires_in_s)}`,
    ];
    const label = el("span", {}, `${pin.name} `, quiet(facts.filter(Boolean).join(" · ")));
    return el("div", {}, el("div.row", {}, label, count), pin.problem && el("p.quiet.warn", {}, pin.problem));
  };
  show("pins", pins.length ? pins.map(row) : empty("None. ", el("code", {}, "warmroute pin add"), " keeps a prefix cached."));
}

function rolloutProgress(model) {
  const gates = Object.entries(model.gates).filter(([, gate]) => gate.value != null);
  const verdict = ([name, { value, limit }]) => {
    const [label, format] = GATES[name];
    return el(value > limit ? "p.quiet.bad" : "p.quiet", {}, `${label}: ${format(value)}; the limit is ${format(limit)}`);
  };
  const moved = `${model.percent}% moved, step ${model.step} of ${model.steps.length}`;
  const heading = el("div.row", {}, el("span", {}, model.model), quiet(moved));
  return el("div", {}, heading, bar(model.percent / 100, "elsewhere"), el("p.quiet", {}, model.message), gates.map(verdict));
}

function showRollout({ rollout, at }) {
  if (rollout.revision == null) return show("rollout", empty("Rollouts need a fleet file: ", el("code", {}, "--config FILE")));
  const kinds = { running: "busy", complete: "good", rolled_back: "warn" };
  const revision = (entry) => {
    const label = el("span", {}, `Revision ${entry.revision} `, quiet(ago(at - (entry.ended_at ?? entry.started_at))));
    const progress = entry.outcome === "running" ? rollout.models.map(rolloutProgress) : [];
    const reason = entry.reason && el("p.quiet", {}, entry.reason);
    return [el("div.row", {}, label, pill(spaced(entry.outcome), kinds[entry.outcome])), ...progress, reason];
  };
  const shares = rollout.pools.map((pool) => `${pool.name} ${pool.ready_workers}/${pool.workers}`);
  const revisions = rollout.history.slice(-SHOWN_REVISIONS).reverse().flatMap(revision);
  const differs = rollout.file_differs && !rollout.target && el("p.quiet.warn", {}, "This router's fleet file differs, and an edit of its models replaces this revision.");
  show("rollout", revisions, differs, el("p.quiet", {}, `Ready by pool: ${shares.join(" · ")}`));
}
