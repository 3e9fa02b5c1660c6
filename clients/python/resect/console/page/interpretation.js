// How the daemon interpreted a request.

import { el, quoted } from "./dom.js";

export function formatInterpretation({ kind, subject, forget_spans }) {
  if (kind === "fact") return `a fact about ${quoted(subject)}, removing ${forget_spans.map(quoted).join(", ")}`;
  return subject ? `the ${kind} ${quoted(subject)}` : `a ${kind}`;
}

/** Edits stored before state format 4 have no interpretation. */
export function renderInterpretation(interpretation) {
  return interpretation && el("p.text", `Interpreted as ${formatInterpretation(interpretation)}.`);
}

/** The alternatives that a Refusal offers, if any. */
export function renderCandidates({ interpretations }) {
  const items = interpretations.map((one) => el("li.text", formatInterpretation(one)));
  return items.length > 0 && el("div", el("p", "Did you mean:"), el("ul", items));
}
