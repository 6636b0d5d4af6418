// Builds elements and words figures. Strings only ever become text nodes, so no name can become markup.

const $ = (id) => document.getElementById(id);
const NONE = "–";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") for (const entry of Object.entries(value)) node.style.setProperty(...entry);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

/** `spec` is a tag and its classes, as in "span.quiet". */
function el(spec, attributes = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  return fill(node, attributes, children);
}

function shape(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Leaves equal content alone, so that a selection survives and a screen reader hears only changes. */
function show(id, ...children) {
  const node = $(id);
  const next = fill(node.cloneNode(), {}, children);
  if (!node.isEqualNode(next)) node.replaceChildren(...next.childNodes);
}

const whole = new Intl.NumberFormat("en").format;
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
const percent = (share) => (share == null ? NONE : `${Math.round(100 * share)}%`);
const spaced = (word) => word.replaceAll("_", " ");

function seconds(value) {
  if (value == null) return NONE;
  if (value < 0.9995) return `${+(1000 * value).toFixed(value < 0.01 ? 1 : 0)} ms`;
  return `${+value.toFixed(value < 10 ? 2 : 0)} s`;
}

function duration(span) {
  if (span < 100) return `${Math.max(0, Math.round(span))} s`;
  if (span < 6000) return `${Math.round(span / 60)} min`;
  return span < 172800 ? `${Math.round(span / 3600)} h` : `${Math.round(span / 86400)} days`;
}

const ago = (age) => `${duration(age)} ago`;
const sum = (values) => values.reduce((total, value) => total + value, 0);

const tone = (name) => ({ "--tone": `var(--${name})` });
const pill = (text, kind) => el(`span.pill.${kind}`, {}, text);
const quiet = (text) => el("span.quiet", {}, text);
const empty = (...text) => el("p.empty", {}, ...text);
const named = (text) => el("span.name", { title: text }, text);
const key = (colour, text) => el("span.key", { style: tone(colour) }, text);
const notice = (kind, title, text) => el(`div.notice.${kind}`, {}, el("strong", {}, `${title} `), el("span", {}, text));

function bar(share, colour) {
  return el("span.bar", {}, el("i", { style: { ...tone(colour), width: percent(Math.min(1, share || 0)) } }));
}

const meter = (text, share, colour) => el("span.meter", {}, el("span", {}, text), bar(share, colour));

/** Each column is a heading, a function from an item to its cell, and "number" if it is aligned right.
 * A narrow window shows each row as a block, in which a cell is labelled with its heading. */
function table(columns, items, rowsOf = (row) => row) {
  const cell = (tag, kind, content, attributes = {}) => el(kind ? `${tag}.${kind}` : tag, attributes, content);
  const cells = (item) => columns.map(([heading, content, kind]) => cell("td", kind, content(item), { "data-label": heading }));
  const headings = el("tr", {}, columns.map(([heading, , kind]) => cell("th", kind, heading)));
  const rows = items.flatMap((item) => rowsOf(el("tr", {}, cells(item)), item));
  return el("table", {}, el("thead", {}, headings), el("tbody", {}, rows));
}

/** Rows of text under an item's row. */
const remarks = (texts, columns) => texts.map((text) => el("tr.problem", {}, el("td.warn", { colspan: columns.length }, text)));

/** A card that is left out while it has nothing to say. */
function showCard(id, children) {
  $(`${id}-card`).hidden = !children.length;
  show(id, children);
}
