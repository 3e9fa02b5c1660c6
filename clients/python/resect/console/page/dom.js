// Elements and figures. A string only ever becomes a text node, so nothing that a user or a model wrote is markup.

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/** `el("p.note", { title }, "text", child)`. The properties are optional, and false children are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.append(...present(children));
  return element;
}

export const fill = (id, ...children) => byId(id).replaceChildren(...present(children));
export const empty = (text) => el("p.empty", text);
export const pill = (tone, text) => el(`span.pill.${tone}`, text);
export const notice = (tone, title, ...children) => el(`div.notice.${tone}`, el("strong.text", title), children);

export function table(headings, rows) {
  const head = el(
    "tr",
    headings.map((heading) => el("th", { scope: "col" }, heading)),
  );
  const body = rows.map((cells) =>
    el(
      "tr",
      cells.map((cell) => el("td", cell)),
    ),
  );
  return el("div.sideways", el("table", el("thead", head), el("tbody", body)));
}

/** A button that starts long work, and so is dimmed while other work runs. */
export function action(selector, text, onclick, ariaLabel = null) {
  const button = el(selector, { onclick, ariaLabel }, text);
  button.dataset.work = "";
  return button;
}

export const percent = (share) => `${Math.round(100 * share)}%`;
export const signed = (value, digits = 2) =>
  `${Number(value.toFixed(digits)) < 0 ? "−" : "+"}${Math.abs(value).toFixed(digits)}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const words = (name) => sentence(name.toLowerCase().replaceAll("_", " "));
export const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

export function shorten(text, length = 60) {
  const characters = [...text.replace(/\s+/g, " ")];
  return characters.length > length ? `${characters.slice(0, length - 1).join("")}…` : characters.join("");
}

export const quoted = (text) => `“\u2068${shorten(text)}\u2069”`;

/** [3, 4, 5, 9] as "3–5, 9". */
export function spans(layers) {
  const starts = layers.filter((layer) => !layers.includes(layer - 1));
  const ends = layers.filter((layer) => !layers.includes(layer + 1));
  return starts.map((start, i) => (start === ends[i] ? start : `${start}–${ends[i]}`)).join(", ");
}
