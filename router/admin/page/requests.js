// The list of recent requests. It holds still while someone chooses from it, or its rows would run away from them.

const OUTCOMES = { served: "good", running: "busy", refused: "warn", cancelled: "quiet", failed: "bad", broken: "bad" };
let hasChosen = false; // a dialog was closed, and neither pointer nor keyboard has moved in the list since

function cachedShare({ cached_tokens: hit, prompt_tokens: all }) {
  return hit == null || !all ? quiet(NONE) : meter(percent(hit / all), hit / all, "cached");
}

const REQUEST_COLUMNS = [
  ["Request", ({ id }) => el("button.link.name.mono", { type: "button", "data-request": id, title: id }, id)],
  ["Outcome", ({ outcome, status }) => pill(status >= 400 ? `${outcome} ${status}` : outcome, OUTCOMES[outcome])],
  ["Model", (request) => named(request.model ?? NONE)],
  ["Worker", (request) => el("span.mono", {}, named(request.worker ?? NONE))],
  ["Reason", (request) => spaced(request.reason ?? NONE)],
  ["Prompt tokens", (request) => (request.prompt_tokens ? whole(request.prompt_tokens) : NONE), "number"],
  ["Cached", cachedShare],
  ["First token", (request) => seconds(request.ttft_s), "number"],
  ["Arrived", (request) => quiet(ago(request.age_s)), "number"],
];

function showRequests({ requests }) {
  const list = $("requests");
  const pointed = matchMedia("(hover: hover)").matches && list.querySelector("table:hover");
  const held = $("dialog").open || (!hasChosen && Boolean(pointed || list.querySelector(":focus-visible")));
  show("held", held ? "Held while you choose" : requests.length ? "Choose one to see why" : "");
  if (held) return;
  const focused = list.querySelector(":focus")?.dataset.request;
  const withError = (row, { error }) => [row, ...remarks(error ? [error] : [], REQUEST_COLUMNS)];
  show("requests", requests.length ? table(REQUEST_COLUMNS, requests, withError) : empty("No request has come yet."));
  const buttons = [...list.querySelectorAll("[data-request]")];
  if (focused) (buttons.find((button) => button.dataset.request === focused) ?? list).focus({ preventScroll: true });
}

function watchRequests() {
  $("dialog").addEventListener("close", () => (hasChosen = true));
  for (const event of ["pointermove", "keydown"]) $("requests").addEventListener(event, () => (hasChosen = false));
}
