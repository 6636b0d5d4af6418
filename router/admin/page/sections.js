// The smaller parts of the page, each drawn from its part of `/status`.

const CAUSES = {
  new: "not seen lately",
  evicted: "more cache would help",
  elsewhere: "on a busier worker",
  stale: "the index was wrong",
  partial_block: "the prompt's end",
  unknown: "no count was given",
};
const OUTCOMES = { served: "good", running: "busy", refused: "warn", cancelled: "quiet", failed: "bad", broken: "bad" };
const SHOWN_REVISIONS = 3;

function showNotices({ notices }) {
  const kind = ({ level }) => (level === "fault" ? "bad" : "warn");
  const words = { bad: "Degraded", warn: "Needs attention" };
  show("notices", notices.map((each) => notice(kind(each), each.title, each.text)));
  show("health", notices.length ? pill(words[kind(notices[0])], kind(notices[0])) : pill("Healthy", "good"));
}

function showFigures({ stats, workers, history }) {
  const now = history.at(-1) ?? {};
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const ready = workers.filter((worker) => worker.state === "ready").length;
  const exact = workers.filter((worker) => worker.index === "exact").length;
  const ended = sum(Object.values(stats.requests));
  const failed = (stats.requests.failed ?? 0) + (stats.requests.broken ?? 0);
  const observed = stats.observed?.cache_aware_hit_rate;
  const basis = observed == null ? `of ${short(stats.prompt_tokens)} prompt tokens` : `cache_aware: ${percent(observed)}`;
  const figure = (title, value, note) => el("div.card.figure", {}, el("h2", {}, title), el("b", {}, value), quiet(note));
  show(
    "figures",
    figure("Hit rate since start", percent(stats.hit_rate), basis),
    figure("First token, p50", seconds(now.ttft_p50_s), now.ttft_p90_s == null ? "no recent stream" : `p90 ${seconds(now.ttft_p90_s)}`),
    figure("Requests a second", short(now.requests_per_s ?? 0), `${short(ended)} so far, ${short(failed)} failed`),
    figure("In flight", whole(sum(workers.map((worker) => worker.in_flight))), `${whole(stats.queue_length)} more in the queue`),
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
  show("missed", `${short(missed)} in all`);
  show("causes", Object.entries(CAUSES).map(row));
}

function showRequests({ requests }) {
  // The list holds still under a pointer or the keyboard, or its rows would run away from both.
  const pointed = matchMedia("(hover: hover)").matches && $("requests").querySelector("table:hover");
  const held = Boolean(pointed || $("requests").querySelector(":focus-visible") || $("dialog").open);
  show("held", held ? "Held while you choose" : requests.length ? "Choose one to see why" : "");
  if (held) return;
  const cached = ({ cached_tokens: hit, prompt_tokens: all }) =>
    hit == null || !all ? quiet(NONE) : meter(percent(hit / all), hit / all, "cached");
  const columns = [
    ["Request", ({ id }) => el("button.link.name.mono", { type: "button", "data-request": id, title: id }, id)],
    ["Outcome", ({ outcome, status }) => pill(status >= 400 ? `${outcome} ${status}` : outcome, OUTCOMES[outcome])],
    ["Worker", (request) => el("span.mono", {}, named(request.worker ?? NONE))],
    ["Reason", (request) => spaced(request.reason ?? NONE), "minor"],
    ["Tokens", (request) => (request.prompt_tokens ? whole(request.prompt_tokens) : NONE), "number.minor"],
    ["Cached", cached],
    ["First token", (request) => seconds(request.ttft_s), "number"],
    ["Arrived", (request) => quiet(ago(request.age_s)), "number"],
  ];
  show("requests", requests.length ? table(columns, requests) : empty("No request has come yet."));
}

function showPins({ pins }) {
  const row = (pin) => {
    const count = pill(`${pin.actual} of ${pin.replicas} workers`, pin.actual < pin.replicas ? "warn" : "good");
    const facts = [
      pin.tokens && `${whole(pin.tokens)} tokens`,
      pin.best_effort && `kept warm, ${percent(pin.residency)} cached`,
      pin.expires_in_s != null && `ends in ${seconds(pin.expires_in_s)}`,
    ];
    const label = el("span", {}, `${pin.name} `, quiet(facts.filter(Boolean).join(" · ")));
    return el("div", {}, el("div.row", {}, label, count), pin.problem && el("p.quiet.warn", {}, pin.problem));
  };
  show("pins", pins.length ? pins.map(row) : empty("None. ", el("code", {}, "warmroute pin add"), " keeps a prefix cached."));
}

function rolloutProgress(model) {
  const gates = Object.entries(model.gates).filter(([, gate]) => gate.value != null);
  const verdict = ([name, { value, limit }]) =>
    el(value > limit ? "p.quiet.bad" : "p.quiet", {}, `${spaced(name)} ${+value.toFixed(3)}, limit ${limit}`);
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
  show("rollout", revisions, el("p.quiet", {}, `Ready by pool: ${shares.join(" · ")}`));
}
