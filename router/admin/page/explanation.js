// The dialog that says where a request went or would go, and why.

const SHOWN_OFFERS = 16;

function tokenSplit({ prompt_tokens: all, missed_tokens: missed }) {
  if (!all || !missed) return [];
  const cached = all - Object.values(missed).reduce((total, tokens) => total + tokens, 0);
  const parts = Object.entries({ cached, ...missed }).filter(([, tokens]) => tokens);
  return [
    el("div.split", {}, parts.map(([cause, tokens]) => el("i", { style: { ...tone(cause), flex: tokens } }))),
    el("div.legend", {}, parts.map(([cause, tokens]) => key(cause, `${whole(tokens)} ${spaced(cause)}`))),
  ];
}

function offerTable({ workers, chosen }) {
  const offers = workers.toSorted((a, b) => (b.id === chosen) - (a.id === chosen) || a.cost_s - b.cost_s);
  const columns = [
    ["Worker", ({ id }) => [el("span.mono", {}, named(id)), " ", id === chosen && pill("chosen", "good")]],
    ["Cached tokens", (offer) => whole(offer.cached_tokens), "number"],
    ["In flight", (offer) => whole(offer.in_flight), "number"],
    ...Object.keys(offers[0].terms_s).map((term) => [term, (offer) => quiet(seconds(offer.terms_s[term])), "number"]),
    ["Cost", (offer) => seconds(offer.cost_s), "number"],
  ];
  const marked = (row, offer) => fill(row, offer.id === chosen ? { class: "chosen" } : {}, []);
  return [
    el("div.scroll", {}, table(columns, offers.slice(0, SHOWN_OFFERS), marked)),
    offers.length > SHOWN_OFFERS && el("p.quiet", {}, `${whole(offers.length - SHOWN_OFFERS)} more workers cost no less.`),
  ];
}

function showExplanation(title, report) {
  const isOffer = (line) => line.startsWith("  ") && line.includes(" in flight; cost "); // the table has these
  const lines = report.explanation.filter((line) => !isOffer(line));
  const paragraphs = lines.map((line) => el(line.startsWith("  ") ? "p.part" : "p", {}, line));
  show("dialog-title", title);
  show("explanation", tokenSplit(report), paragraphs, report.workers ? offerTable(report) : []);
  if (!$("dialog").open) $("dialog").showModal();
}
