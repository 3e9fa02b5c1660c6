// Every request, newest first, with its rollback and its report.

import { list } from "./api.js";
import { change } from "./change.js";
import { action, byId, el, empty, fill, percent, pill, quoted, sentence, shorten, table, words } from "./dom.js";
import { showAblation, showRollback } from "./outcome.js";
import { showReport } from "./report.js";
import { canBegin } from "./work.js";

const STATES = {
  EDIT_STATE_ACTIVE: ["good", "Active"],
  EDIT_STATE_REVIVED: ["warm", "Revived"],
  EDIT_STATE_ROLLED_BACK: ["plain", "Rolled back"],
  EDIT_STATE_REFUSED: ["bad", "Refused"],
};
const ROWS = 10;
const TIME = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });

let edits = [];
let limit = ROWS;

export async function refreshHistory() {
  try {
    edits = (await list("list-edits", "edits", { include_refused: true })).reverse();
    render();
  } catch (failure) {
    edits = [];
    fill("history", empty(`${sentence(failure.message)}.`));
  }
}

function render() {
  const wanted = byId("filter").value.trim().toLowerCase();
  const found = edits.filter(({ ablation_id, request }) =>
    [ablation_id, request.forget_text, request.reference].some((text) => text.toLowerCase().includes(wanted)),
  );
  const focused = byId("history").contains(document.activeElement) && document.activeElement;
  const more = () => {
    limit *= 4;
    render();
  };
  fill(
    "history",
    found.length
      ? table(["Revision", "Target", "State", "Result", "Time", "Actions"], found.slice(0, limit).map(row))
      : empty(
          edits.length ? "No request matches the filter." : "No edits yet. Each will be listed here, refused ones too.",
        ),
    found.length > limit && el("button.quiet.small", { onclick: more }, `Show more of the ${found.length}`),
  );
  if (focused) {
    const twin = [...byId("history").querySelectorAll("button")].find((one) => one.ariaLabel === focused.ariaLabel);
    (twin ?? byId("history")).focus({ preventScroll: true });
  }
}

function row({ ablation_id: id, state, create_time, request, result, refusal_reason, purged, verified }) {
  const text = purged ? "Text purged" : request.forget_text;
  const button = (name, onclick) => action("button.small", name, onclick, `${name}: ${shorten(text)}, ${id}`);
  const undo = () =>
    rollBack({ ablation_id: id }, quoted(text), "The model will know this target again. Other edits stay.");
  const standing = ["EDIT_STATE_ACTIVE", "EDIT_STATE_REVIVED"].includes(state);
  return [
    result?.revision ?? "–",
    [
      el(purged ? "p.clip.note" : "p.clip", { title: shorten(text, 400) }, shorten(text, 200)),
      el("p.clip.note", el("span.code", id), request.reference && ` · ${request.reference}`),
    ],
    [pill(...STATES[state]), state === "EDIT_STATE_ACTIVE" && !verified && !purged && el("p.note", "Not rechecked")],
    result ? `${percent(result.recall_after)} left` : el("span.note", words(refusal_reason)),
    el("time.note", { dateTime: create_time }, TIME.format(new Date(create_time))),
    el(
      "div.row",
      button("Report", () => showReport(id)),
      result && button("Details", () => canBegin() && showAblation(text, result)),
      standing && !purged && button("Roll back", undo),
    ),
  ];
}

function rollBack(body, what, consequence) {
  if (!canBegin()) return;
  const dialog = byId("confirm");
  fill("confirm-title", `Roll back ${what}?`);
  fill("confirm-text", consequence);
  dialog.returnValue = "";
  dialog.onclose = () => {
    const overrides = { WOULD_REVIVE: ["Roll back anyway", { allow_revival: true }] };
    if (dialog.returnValue)
      change({ title: `Rolling back ${what}`, path: "rollback", body, show: showRollback, overrides });
  };
  dialog.showModal();
}

byId("filter").oninput = render;
byId("go-back").onsubmit = (event) => {
  event.preventDefault();
  const revision = event.target.elements.revision.valueAsNumber;
  const consequence = "The weights of that revision will be served again, without any edit made since.";
  rollBack({ to_revision: revision }, `to revision ${revision}`, consequence);
};
