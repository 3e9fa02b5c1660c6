// The daemon's state: followed by Watch, and sought again whenever it is lost.

import { call, keepToken, stream } from "./api.js";
import { byId, count, el, fill, percent, sentence } from "./dom.js";
import { isBusy, noteProgress } from "./work.js";

const RETRY_MILLISECONDS = 1500;
// Only another token will help, and giving one ends the wait.
const DENIED_MILLISECONDS = 15000;

let watching = new AbortController();
let wake = () => {};

/** Calls `onRevision` whenever the weights may have changed. */
export async function follow(onRevision) {
  for (;;) {
    watching = new AbortController();
    if (!document.hidden || isBusy()) await watch(onRevision).catch((failure) => explain(failure, onRevision));
    await new Promise((resolve) => {
      wake = resolve;
      setTimeout(resolve, byId("sign-in").hidden ? RETRY_MILLISECONDS : DENIED_MILLISECONDS);
    });
  }
}

async function watch(onRevision) {
  let ready = false;
  for await (const { revision, progress } of stream("watch", {}, watching.signal)) {
    if (revision === undefined) {
      const stage = progress ? `${sentence(progress.stage)}, ${percent(progress.fraction)} done.` : "";
      setState("warm", "Loading", "The daemon is getting ready", stage);
    } else if (progress && ready) {
      noteProgress(progress);
    } else {
      ready = true;
      setState("good", "Connected");
      onRevision();
    }
  }
}

function explain(failure, onRevision) {
  if (failure.status === "CANCELLED" && watching.signal.aborted) return;
  if (failure.status === "UNAUTHENTICATED") {
    setState("warm", "Token needed");
  } else if (failure.status === "PERMISSION_DENIED") {
    setState("warm", "Reader", "This token may only ask the current weights", "Give an editor's token for the rest.");
    onRevision();
  } else if (failure.status === "NO_CONSOLE") {
    setState(
      "bad",
      "Disconnected",
      "The console has stopped",
      "Run “resect console” again, and this page will carry on.",
    );
  } else {
    const text = "This page will carry on as soon as resectd answers. What it shows may be out of date.";
    setState("bad", "Disconnected", "The daemon cannot be reached", text, el("span.note.code.text", failure.message));
  }
}

function setState(tone, name, title, ...details) {
  const ready = tone === "good";
  document.body.classList.toggle("stale", !ready);
  byId("sign-in").hidden = !["Token needed", "Reader"].includes(name);
  if (byId("connection").textContent !== name)
    Object.assign(byId("connection"), { className: `pill ${tone}`, textContent: name });
  const notice = el(
    "div",
    el("strong", title),
    details.map((detail) => el("p", detail)),
  );
  // An alert is read aloud each time that it is written.
  if (byId("outage").textContent !== notice.textContent) fill("outage", [...notice.children]);
  Object.assign(byId("outage"), { className: `notice ${tone}`, hidden: !title });
}

export async function refreshStatus() {
  const status = await call("get-status");
  const revived = status.revived_ablation_ids.length;
  const facts = {
    Model: status.model,
    Device: `${status.device} · ${status.dtype}`,
    Revision: [
      status.revision,
      " · ",
      el("span.code", { title: status.weights_digest }, status.weights_digest.slice(0, 12)),
    ],
    Active: [
      count(status.active_ablation_ids.length, "edit"),
      revived > 0 && el("span.toned.warm", `, ${revived} revived`),
    ],
    "Damage budget": `${status.damage_budget_left_pct.toFixed(1)} of ${status.damage_budget_pct}% left`,
  };
  fill(
    "served",
    Object.entries(facts).map(([name, value]) => el("div", el("dt", name), el("dd", value))),
  );
  return status;
}

function takeKey() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (!key) return;
  keepToken(key);
  wake();
  history.replaceState(null, "", location.pathname);
}

takeKey();
addEventListener("hashchange", takeKey);
byId("sign-in").onsubmit = async (event) => {
  event.preventDefault();
  keepToken(byId("token").value.trim());
  event.target.reset();
  fill("token-note");
  await call("get-status").then(wake, (failure) => fill("token-note", `${sentence(failure.message)}.`));
};
// A browser opens six connections to a host, so idle tabs in the background give their Watch up.
document.addEventListener("visibilitychange", () => (document.hidden ? isBusy() || watching.abort() : wake()));
