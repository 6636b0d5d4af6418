// The dialog that says where a request went or would go, and why.

const SHOWN_CANDIDATES = 16;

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
  const columns = [
    ["Worker", ({ id }) => [el("span.mono", {}, named(id)), " ", id === chosen && pill("chosen", "good")]],
    ["Cached tokens", (candidate) => whole(candidate.cached_tokens), "number"],
    ["In flight", (candidate) => whole(candidate.in_flight), "number"],
    ...Object.keys(candidates[0].terms_s).map((term) => [term, (candidate) => quiet(seconds(candidate.terms_s[term])), "number"]),
    ["Cost", (candidate) => seconds(candidate.cost_s), "number"],
  ];
  const marked = (row, candidate) => fill(row, candidate.id === chosen ? { class: "chosen" } : {}, []);
  return [
    el("div.scroll", {}, table(columns, candidates.slice(0, SHOWN_CANDIDATES), marked)),
    candidates.length > SHOWN_CANDIDATES && el("p.quiet", {}, `${whole(candidates.length - SHOWN_CANDIDATES)} more workers cost no less.`),
  ];
}

function showExplanation(title, report) {
  const isCandidate = (line) => line.startsWith("  ") && line.includes(" in flight; cost "); // the table has these
  const lines = report.explanation.filter((line) => !isCandidate(line));
  const paragraphs = lines.map((line) => el(line.startsWith("  ") ? "p.part" : "p", {}, line));
  show("dialog-title", title);
  show("explanation", tokenSplit(report), paragraphs, report.workers ? candidateTable(report) : []);
  if (!$("dialog").open) $("dialog").showModal();
}
