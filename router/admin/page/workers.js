// The table of workers: those in trouble first, a page at a time, so that a large fleet costs what a small one does.

const PAGE_WORKERS = 20;
const STATES = { ready: "good", starting: "busy", warming: "busy", paused: "warn", draining: "warn", ejected: "warn", down: "bad" };
const INDEXES = { exact: "good", partial: "warn", approximate: "quiet" };
const byName = new Intl.Collator("en", { numeric: true }).compare;
let workerPage = 0;

const urgency = (worker) => (worker.state === "down" ? 3 : worker.problems.length ? 2 : +(worker.state !== "ready"));
const stateOf = (worker) => (worker.breaker === "open" && worker.state === "ready" ? "ejected" : worker.state);
const requestsOn = (worker) => worker.in_flight + worker.other_in_flight;

function cacheFill(worker) {
  if (!worker.capacity_tokens || worker.state === "down") return quiet("unknown");
  const share = ((worker.cached_blocks - worker.host_blocks) * worker.block_size) / worker.capacity_tokens;
  return meter(percent(Math.min(1, share)), share, "cached");
}

function workerColumns(workers) {
  const busiest = workers.reduce((most, worker) => Math.max(most, requestsOn(worker)), 4);
  const feeds = { redis: " over Redis", http: " over HTTP" };
  return [
    ["Worker", (worker) => el("span.mono", {}, named(worker.id))],
    ["State", (worker) => pill(stateOf(worker), STATES[stateOf(worker)])],
    ["Model", (worker) => named(worker.model ?? NONE)],
    ["Pool", (worker) => named(worker.pool)],
    ...(workers.some((worker) => worker.role !== "both") ? [["Role", (worker) => worker.role]] : []),
    ["In flight", (worker) => meter(whole(requestsOn(worker)), requestsOn(worker) / busiest, "elsewhere")],
    ["Cache fill", cacheFill],
    ["Capacity", (worker) => (worker.capacity_tokens ? `${short(worker.capacity_tokens)} tokens` : NONE)],
    ["Index", (worker) => [pill(worker.index, INDEXES[worker.index]), quiet(feeds[worker.feed])]],
  ];
}

function showWorkers(workers) {
  const words = $("filter").value.toLowerCase().split(/\s+/);
  const shownOf = (worker) => [worker.id, worker.model, worker.pool, worker.role, stateOf(worker), worker.index, worker.feed];
  const text = (worker) => [...shownOf(worker), ...worker.problems].join(" ").toLowerCase();
  const found = workers.filter((worker) => words.every((word) => text(worker).includes(word)));
  found.sort((a, b) => urgency(b) - urgency(a) || byName(a.id, b.id));
  const pages = Math.ceil(found.length / PAGE_WORKERS);
  workerPage = Math.max(0, Math.min(workerPage, pages - 1));
  const start = workerPage * PAGE_WORKERS;
  const shown = found.slice(start, start + PAGE_WORKERS);
  const columns = workerColumns(workers);
  const withProblems = (row, worker) => [row, ...remarks(worker.problems, columns)];
  const absent = workers.length ? "No worker matches the filter." : "Workers are listed here as the router finds them.";
  show("workers", shown.length ? table(columns, shown, withProblems) : empty(absent));
  show("range", `${whole(start + 1)}–${whole(start + shown.length)} of ${whole(found.length)}`);
  $("filter").hidden = !workers.length;
  $("pager").hidden = pages < 2;
  $("previous").ariaDisabled = workerPage === 0;
  $("next").ariaDisabled = workerPage === pages - 1;
}

function watchWorkers(redraw) {
  const turnTo = (page) => {
    workerPage = page;
    redraw();
  };
  $("filter").addEventListener("input", () => turnTo(0));
  $("previous").addEventListener("click", () => turnTo(workerPage - 1));
  $("next").addEventListener("click", () => turnTo(workerPage + 1));
}
