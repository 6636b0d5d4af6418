// The dialog that says where a request went or would go, and why.

const SHOWN_CANDIDATES = 16;
const score = (cost) => cost.toFixed(3); // a weighted cost, which is no time

function tokenSplit({ prompt_tokens: all, missed_tokens: missed }) {
  if (!all || !missed) return [];
  const cached = all - Object.values(missed).reduce((total, tokens) => total + tokens, 0);
  const parts = Object.entries({ cached, ...missed }).filter(([, tokens]) => tokens);
  return [
    el("div.split", {}, parts.map(([cause, tokens]) => el("i", { style: { ...tone(cause), flex: tokens } }))),
    el("div.legend", {}, parts.map(([cause, tokens]) => key(cause, `${whole(tokens)} ${spaced(cause)}`))),
  ];
}

function candidateTable({ workers, chosen }) {
  const candidates = workers.toSorted((a, b) => (b.id === chosen) - (a.id === chosen) || a.cost_s - b.cost_s);
  const terms = new Set(candidates.flatMap((candidate) => Object.keys(candidate.terms_s)));
  const columns = [
    ["Worker", ({ id }) => [el("span.mono", {}, named(id)), " ", id === chosen && pill("chosen", "good")]],
    ["Cached tokens", (candidate) => whole(candidate.cached_tokens), "number"],
    ["In flight", (candidate) => whole(candidate.in_flight), "number"],
    ...[...terms].map((term) => [spaced(term), (candidate) => quiet(score(candidate.terms_s[term] ?? 0)), "number"]),
    ["Score", (candidate) => score(candidate.cost_s), "number"],
  ];
  const marked = (row, candidate) => fill(row, candidate.id === chosen ? { class: "chosen" } : {}, []);
  return [
    el("div.scroll", {}, table(columns, candidates.slice(0, SHOWN_CANDIDATES), marked)),
    candidates.length > SHOWN_CANDIDATES && el("p.quiet", {}, `${whole(candidates.length - SHOWN_CANDIDATES)} more workers score no better.`),
  ];
}

function showExplanation(title, report) {
  const isCandidate = (line) => line.startsWith("  ") && line.includes(" in flight; score "); // the table has these
  const isAboutScores = (line) => line.startsWith("Each worker's score");
  const isWarning = (line) => line.startsWith("No worker can hold it");
  const lines = report.explanation.filter((line) => !isCandidate(line) && !isAboutScores(line));
  const paragraphs = lines.map((line) => el(isWarning(line) ? "p.bad" : line.startsWith("  ") ? "p.part" : "p", {}, line));
  const caption = report.explanation.filter(isAboutScores).map((line) => el("p.quiet.caption", {}, line));
  show("dialog-title", title);
  show("explanation", tokenSplit(report), paragraphs, caption, report.workers ? candidateTable(report) : []);
  if (!$("dialog").open) $("dialog").showModal();
}
