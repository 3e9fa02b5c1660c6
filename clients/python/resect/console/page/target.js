// The form for a target, and its two uses: Locate and Ablate.

import { change } from "./change.js";
import { byId, el, fill, notice, quoted, sentence } from "./dom.js";
import { renderCandidates } from "./interpretation.js";
import { showLayers, showUnlit } from "./layers.js";
import { showMap } from "./map.js";
import { showAblation } from "./outcome.js";
import { showNoRisk, showRisk } from "./risk.js";
import { begin, canBegin } from "./work.js";

const form = byId("target");
let served = null;
let shown = {};

/** Takes the daemon's status at each revision. What Locate said stays, under the revision that it names. */
export function followStatus(status) {
  if (served && status.base_digest !== served.base_digest) shown = {};
  served = status;
  if (!shown.located?.layer_scores) showUnlit(status.layer_count);
  return showMap(shown.target, shown.located);
}

function requests() {
  const fields = Object.fromEntries(new FormData(form));
  const number = (name) => (fields[name] === "" ? undefined : Number(fields[name]));
  const lines = (name) => fields[name].split("\n").filter((line) => line.trim());
  const { forget_text, kind, subject, language, method, reference } = fields;
  const target = {
    forget_text,
    kind,
    subject,
    language,
    forget_spans: lines("forget_spans"),
    top_k_layers: number("top_k_layers"),
    aliases: lines("aliases"),
  };
  const edit = {
    ...target,
    method,
    reference,
    ablation_strength: number("ablation_strength"),
    cascade_threshold: number("cascade_threshold"),
    retain_examples: lines("retain_examples"),
    validate_only: "validate_only" in fields,
  };
  return { target, edit };
}

function place(target, located) {
  shown = { target, located };
  if (!located && served) showUnlit(served.layer_count);
  showMap(target, located);
}

function locate({ target, edit }) {
  return begin(async (run) => {
    const title = `Locating ${quoted(target.forget_text)}`;
    place(target);
    showNoRisk(`${title}…`);
    try {
      const located = await run(title, "locate", target);
      place(target, located);
      showLayers(located, edit.method === "projection" ? located.layers : located.auto_layers);
      showRisk(target.forget_text, located);
    } catch (failure) {
      place();
      if (failure.status === "CANCELLED") showNoRisk();
      else {
        const cause = el("p.text", { role: "alert" }, `${sentence(failure.message)}.`);
        fill("risk", notice("bad", "Locate failed", cause, failure.refusal && renderCandidates(failure.refusal)));
      }
    }
  });
}

function ablate({ target, edit }) {
  // Another target's layers and neighbours must not stand beside this one's surgery.
  if (canBegin() && target.forget_text !== shown.target?.forget_text) {
    place(target);
    showNoRisk();
  }
  return change({
    title: `${edit.validate_only ? "Trying" : "Ablating"} ${quoted(edit.forget_text)}`,
    path: "ablate",
    body: edit,
    show: (result) => showAblation(edit.forget_text, result),
    onRefusal: ({ overlaps }) => overlaps.length > 0 && place(target, { ...shown.located, overlaps }),
    overrides: { OVERLAP: ["Ablate anyway", { force_ablate: true }] },
  });
}

function showOptions(open) {
  byId("options").hidden = !open;
  byId("show-options").ariaExpanded = open;
}

form.onsubmit = (event) => {
  event.preventDefault();
  (event.submitter?.value === "ablate" ? ablate : locate)(requests());
};
// Enter locates, which changes nothing. With Shift it begins a new line of a passage.
byId("forget-text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
byId("show-options").onclick = () => showOptions(byId("options").hidden);
byId("options").addEventListener("invalid", () => showOptions(true), true);
