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

function ago(age) {
  if (age < 100) return `${Math.max(0, Math.round(age))} s ago`;
  return age < 6000 ? `${Math.round(age / 60)} min ago` : `${Math.round(age / 3600)} h ago`;
}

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

/** Each column is a heading, a function from an item to its cell, and its classes: "number" is aligned
 * right, and "minor" is left out of a narrow window. */
function table(columns, items, rowsOf = (row) => row) {
  const cell = (tag, kind, content) => el(kind ? `${tag}.${kind}` : tag, {}, content);
  const row = (item) => el("tr", {}, columns.map(([, content, kind]) => cell("td", kind, content(item))));
  const headings = el("tr", {}, columns.map(([heading, , kind]) => cell("th", kind, heading)));
  return el("table", {}, el("thead", {}, headings), el("tbody", {}, items.flatMap((item) => rowsOf(row(item), item))));
}
