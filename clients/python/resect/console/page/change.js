// The course of any change to the weights: its stages, its outcome or refusal, then its drift.

import { measureIfWanted } from "./drift.js";
import { showFailure, showStages } from "./outcome.js";
import { begin } from "./work.js";

/** `overrides` has, by reason, the text of a button and the fields with which it sends the request again. */
export function change(job, requestId = crypto.randomUUID()) {
  const { title, path, body, show, overrides, onRefusal } = job;
  return begin(async (run) => {
    let result;
    try {
      result = await run(title, path, { ...body, request_id: requestId }, showStages(title));
    } catch (failure) {
      if (failure.refusal) onRefusal?.(failure.refusal);
      const [text, fields] = overrides[failure.reason] ?? [];
      const override = text && [text, () => change({ ...job, body: { ...body, ...fields } })];
      return showFailure(title, failure, { override, again: () => change(job, requestId) });
    } finally {
      // A refusal is stored too, and makes no revision that Watch would tell of.
      document.dispatchEvent(new Event("history-changed"));
    }
    show(result);
    if (!body.validate_only) await measureIfWanted(run, result.revision);
  });
}
