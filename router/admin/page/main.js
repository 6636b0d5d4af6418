// Polls the router, asks for its token, and handles the controls.

const POLL_MS = 2000;
const USAGE_MS = 6000;
const TIMEOUT_MS = 10000;
const TOKEN_KEY = "warmroute.v1.token";
const THEME_KEY = "warmroute.v1.theme";
let latest = null;
let paused = false;
let usageDue = 0;

/** A browser may forbid storage. The page then forgets when it is reloaded. */
function storage(name) {
  try {
    return window[name];
  } catch {
    return {};
  }
}
const [tab, browser] = [storage("sessionStorage"), storage("localStorage")];

async function call(path, body) {
  // A header holds bytes, and the router compares those of UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(tab[TOKEN_KEY] ?? ""));
  const headers = bytes ? { Authorization: `Bearer ${bytes}` } : {};
  let reply, report;
  try {
    reply = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal: AbortSignal.timeout(TIMEOUT_MS) });
    report = await reply.json();
  } catch {
    throw new Error("The router does not answer.");
  }
  if (!reply.ok) throw Object.assign(new Error(report.error.message), { status: reply.status });
  return report;
}

function drawCharts() {
  if (latest) for (const name of Object.keys(CHARTS)) showChart(name, latest.history);
}

function draw() {
  $("login").hidden = true;
  $("fleet").hidden = false;
  $("fleet").classList.remove("outdated");
  const { routers, redis } = latest.stats;
  const facts = [`${inferenceUrl(latest)}/v1`, routers > 1 && `one of ${routers} routers`, redis !== "off" && `Redis ${redis}`];
  show("address", facts.filter(Boolean).join(" · "));
  show("trouble");
  for (const part of [showService, showExample, showFigures, showCauses, showRequests]) part(latest);
  for (const part of [showPins, showRollout, showConversations, showMoved, showWeights]) part(latest);
  showWorkers(latest.workers);
  drawCharts();
}

function askForToken() {
  show("login-error", tab[TOKEN_KEY] && "The router refused that token.");
  delete tab[TOKEN_KEY];
  for (const id of ["health", "address", "trouble"]) show(id);
  $("dialog").close();
  $("fleet").hidden = true;
  $("login").hidden = false;
  $("token").focus();
}

function showOutage(error) {
  const age = latest ? ` The figures below are from ${new Date(1000 * latest.at).toLocaleTimeString()}.` : "";
  show("health", pill("No answer", "bad"));
  show("trouble", notice("bad", "The router does not answer", `${error.status ? error.message : "Trying again."}${age}`));
  $("fleet").classList.add("outdated");
}

async function refresh() {
  try {
    latest = await call("status");
  } catch (error) {
    return error.status === 401 ? askForToken() : showOutage(error);
  }
  if (paused) return;
  draw();
  if (Date.now() >= usageDue) refreshUsage();
}

/** Apart from the rest, since it comes from Redis. */
async function refreshUsage() {
  usageDue = Date.now() + USAGE_MS;
  const report = await call("usage").catch((error) => error.status === 503 && { usage: null });
  if (report && !paused) showUsage(report.usage);
}

async function poll() {
  try {
    if (!paused && !document.hidden && ($("login").hidden || tab[TOKEN_KEY])) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

function setPaused(value) {
  paused = value;
  show("pause", paused ? "Resume" : "Pause");
  if (paused) show("health", pill("Paused", "quiet"));
  else refresh();
}

async function explainBody(event) {
  event.preventDefault();
  show("try-error");
  try {
    const { body, path, isMessage } = readPasted($("body").value.trim(), readyModel(latest));
    const report = await call(path ? `explain?path=${path}` : "explain", body);
    showExplanation(isMessage ? "Where this would go, as a user's message" : "Where this request would go", report);
  } catch (error) {
    show("try-error", error.message);
  }
}

async function explainRequest(event) {
  const id = event.target.closest("tr")?.querySelector("[data-request]")?.dataset.request;
  if (!id) return;
  const report = await call(`requests/${encodeURIComponent(id)}`).catch((error) => ({ explanation: [error.message] }));
  showExplanation(`Request ${id}`, report);
}

const systemDark = matchMedia("(prefers-color-scheme: dark)");

function showTheme() {
  const dark = browser[THEME_KEY] ? browser[THEME_KEY] === "dark" : systemDark.matches;
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  show("theme", dark ? "Light" : "Dark");
}

$("theme").addEventListener("click", () => {
  const dark = document.documentElement.dataset.theme !== "dark";
  if (dark === systemDark.matches) delete browser[THEME_KEY];
  else browser[THEME_KEY] = dark ? "dark" : "light";
  showTheme();
});
$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  tab[TOKEN_KEY] = $("token").value.trim();
  $("token").value = "";
  setPaused(false);
});
$("body").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("try").requestSubmit();
});
$("pause").addEventListener("click", () => setPaused(!paused));
$("try").addEventListener("submit", explainBody);
$("requests").addEventListener("click", explainRequest);
$("close").addEventListener("click", () => $("dialog").close());
$("copy").addEventListener("click", copyExample);
watchRequests();
systemDark.addEventListener("change", showTheme);
watchCharts(drawCharts);
watchWorkers(() => showWorkers(latest.workers));
showTheme();
poll();
