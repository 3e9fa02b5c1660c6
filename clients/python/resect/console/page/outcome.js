// The Surgery panel: the stages of a change as they come, then what it did or why it was refused.

import {
  action,
  byId,
  count,
  el,
  empty,
  fill,
  notice,
  percent,
  pill,
  quoted,
  sentence,
  signed,
  spans,
  table,
  words,
} from "./dom.js";
import { renderCandidates, renderInterpretation } from "./interpretation.js";
import { showReport } from "./report.js";
import { overlaps } from "./risk.js";

// After these, the daemon may or may not have committed.
const UNKNOWN = ["UNAVAILABLE", "NO_CONSOLE", "DEADLINE_EXCEEDED"];

export function showNoOutcome() {
  fill("outcome", empty("Ablate a target to follow each attempt here. No weight changes unless one passes the guard."));
}

/** Returns what takes each Progress. */
export function showStages(title) {
  const stages = el("ol.stages");
  show(el("div.row", pill("warm", "Working"), el("strong.clip", title)), stages);
  return ({ stage }) => {
    if (stages.lastChild?.textContent === sentence(stage)) return;
    stages.append(el(stage.includes("failed the guard") ? "li.text.bad" : "li.text", sentence(stage)));
  };
}

/** `result` is an AblateResponse. */
export function showAblation(text, result) {
  const samples = result.samples.map((one) => [one.prompt, one.before, one.after].map((part) => el("span.text", part)));
  const [tone, state] = result.ablation_id ? ["good", `Revision ${result.revision}`] : ["warm", "Dry run"];
  show(
    el(
      "div.row",
      pill(tone, state),
      el("strong.clip", `${quoted(text)} ${result.ablation_id ? "passed the guard" : "would pass the guard"}`),
      el("span.note.grow", `${result.kind}, by ${result.method}`),
      reportButton(result.ablation_id),
    ),
    renderInterpretation(result.interpretation),
    result.already_removed && el("p", "Other edits already hide this target, so no weight changed."),
    el("dl.tiles", result.debiasing ? biasTiles(result) : forgettingTiles(result)),
    attempts(result.cascade_attempts),
    ids("Repaired, since this edit had revived them", result.repaired_ablation_ids),
    samples.length > 0 &&
      el("details", el("summary", "Completions before and after"), table(["Prompt", "Before", "After"], samples)),
  );
}

/** `result` is a RollbackResponse. */
export function showRollback(result) {
  show(
    el("div.row", pill("good", `Revision ${result.revision}`), el("strong", "Rolled back")),
    ids("Taken out", result.rolled_back_ablation_ids),
    ids("Put back", result.restored_ablation_ids),
    ids("Repaired", result.repaired_ablation_ids),
    ids("Revived: their targets are back", result.revived_ablation_ids),
    ids("Digest of the weights", [result.weights_digest]),
  );
}

/** `again` repeats the very request. `override` is the text of a button that passes the refusal, and what it does. */
export function showFailure(title, failure, { again, override }) {
  const { refusal, reason, status } = failure;
  if (status === "CANCELLED") {
    const text = "Nothing changes unless it was already being committed, in which case the history shows it.";
    return show(notice("plain", `Cancelled: ${title}`, el("p", text)));
  }
  const unknown = UNKNOWN.includes(status);
  show(
    notice(
      "bad",
      `${refusal ? "Refused" : "Failed"}: ${words(reason).toLowerCase()}`,
      el("p.note.text", title),
      refusal?.overlaps.length
        ? [el("p", "An earlier edit lies close to this target:"), overlaps(refusal.overlaps)]
        : el("p.text", `${sentence(failure.message)}.`),
      reason !== "AMBIGUOUS_REQUEST" && renderInterpretation(refusal?.interpretation),
      refusal && renderCandidates(refusal),
      refusal && el("p.note", "The weights are as they were."),
      unknown && el("p", "It may have been committed. Sending it again is safe, and gives its outcome."),
      el(
        "div.row",
        override && action("button.small.danger", ...override),
        unknown && action("button.small", "Send again", again),
        reportButton(refusal?.ablation_id),
      ),
    ),
    refusal && attempts(refusal.cascade_attempts),
    refusal && ids("Would come back", refusal.revived_ablation_ids),
    refusal?.prompts_tried.length > 0 &&
      el(
        "details",
        el("summary", "Prompts tried"),
        el(
          "ul",
          refusal.prompts_tried.map((one) => el("li.text.code", one)),
        ),
      ),
  );
}

function show(...children) {
  fill("outcome", children);
  // Focus moves here only if it has no better place, as when the button that had it is gone.
  if (document.activeElement === document.body) byId("outcome").focus({ preventScroll: true });
  byId("surgery").scrollIntoView({ block: "nearest" });
}

const tile = (name, before, after, note) =>
  el("div", el("dt", name), el("dd.figure", el("span", `${before} → `), after), el("dd.note", note));

function forgettingTiles(result) {
  const share = (name, before, after, probes, noun) =>
    probes > 0 && tile(name, percent(before), percent(after), `of ${count(probes, noun)}`);
  const recallProbe = { held_out: "held-out probe", fitted: "fitted probe" }[result.recall_source] ?? "probe";
  const { neighbour_retention_before: known, neighbour_retention_after: kept } = result;
  return [
    share("Target recalled", result.recall_before, result.recall_after, result.recall_probes, recallProbe),
    share("Neighbours kept", known, kept, result.neighbour_probes, "held-out probe"),
    perplexityTile(result),
  ];
}

function biasTiles(result) {
  const { before, after } = result.debiasing;
  const figure = (key, format) => key in after && tile(words(key), format(before[key] ?? 0), format(after[key]));
  const shares = ["accuracy", "worst_group_accuracy", "retention"].map((key) => figure(key, percent));
  return [figure("bias", (value) => value.toFixed(2)), shares, !("accuracy" in after) && perplexityTile(result)];
}

function perplexityTile({ neutral_perplexity_before: before, neutral_perplexity_after: after }) {
  return (
    before > 0 &&
    tile("Neutral perplexity", before.toFixed(2), after.toFixed(2), `${signed(100 * (after / before - 1))}%`)
  );
}

function attempts(tried) {
  // A bias has no neighbours, and its damage may be in accuracy.
  const bias = tried.some((one) => one.figures);
  const row = (one, index) => [
    index + 1,
    spans(one.layers) || "–",
    Number(one.strength.toPrecision(3)),
    percent(one.recall),
    bias || one.neighbour_retention === undefined ? "–" : percent(one.neighbour_retention),
    `${signed(one.degradation_pct)}%`,
    one.success ? pill("good", "Passed") : pill("bad", "Failed"),
  ];
  const headings = ["Attempt", "Layers", "Strength", "Target", "Neighbours", bias ? "Damage" : "Perplexity", "Guard"];
  const causes = tried.map(
    (one, index) => !one.success && el("li.text", `Attempt ${index + 1}: ${one.failures.join("; ")}.`),
  );
  return tried.length > 0 && el("div.stack", table(headings, tried.map(row)), el("ul.note", causes));
}

const ids = (title, some) => some.length > 0 && el("div", el("h3", title), el("p.code.text", some.join(", ")));
const reportButton = (id) => id && action("button.small", "Report", () => showReport(id));
