// What Locate says an edit would touch: overlapping edits, related terms and neighbours.

import { el, empty, fill, notice, quoted, sentence, signed } from "./dom.js";
import { formatInterpretation } from "./interpretation.js";

export function showNoRisk(text = "Locate shows the terms that would go with a target, and the neighbours at risk.") {
  fill("risk", empty(text));
}

export function showRisk(text, located) {
  const warningTitle = located.layers.length > 0 ? "Entangled" : "Nothing found";
  fill(
    "risk",
    el("p.note.text", `${quoted(text)}, interpreted as ${formatInterpretation(located.interpretation)}, at revision ${located.revision}`),
    located.overlaps.length > 0 && notice("bad", "Overlaps an earlier edit", overlaps(located.overlaps)),
    located.warning && notice("warm", warningTitle, el("p.text", sentence(located.warning))),
    terms("Forgotten with it", "warm", located.related_terms),
    terms("Neighbours at risk", "good", located.neighbours),
  );
}

export function overlaps(found) {
  const line = ({ past_concept, similarity, historical_perplexity_degradation: cost }) =>
    el(
      "li.text",
      `${quoted(past_concept)}, similarity ${similarity.toFixed(2)}, which moved perplexity by ${signed(cost)}%.`,
    );
  return el("ul", found.map(line));
}

function terms(title, tone, found) {
  const line = ({ text, similarity }) =>
    el(
      `li.term.${tone}`,
      el("span.clip", { title: text }, text),
      el("span.bar", { style: `--share: ${100 * Math.max(0, similarity)}%` }),
      el("span.figure", { title: "Cosine with the target" }, similarity.toFixed(2)),
    );
  const list = el("ul", { tabIndex: 0, ariaLabel: title }, found.map(line));
  return el("div.terms", el("h3", `${title} · ${found.length}`), found.length ? list : el("p.note", "None found."));
}
