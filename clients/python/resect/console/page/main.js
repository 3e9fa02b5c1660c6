// Starts the page, and refreshes its panels at each revision.

import { clearChat, followRevision } from "./chat.js";
import { follow, refreshStatus } from "./connection.js";
import { refreshDrift } from "./drift.js";
import { refreshHistory } from "./history.js";
import { showNoOutcome } from "./outcome.js";
import { showNoRisk } from "./risk.js";
import { followStatus } from "./target.js";

/** A batch commits faster than a long history can be read, so calls meanwhile are merged into one, after a rest. */
function merged(refresh) {
  let running = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    while (wanted) {
      wanted = false;
      const started = Date.now();
      await refresh();
      await new Promise((resolve) => setTimeout(resolve, 2 * (Date.now() - started)));
    }
    running = false;
  };
}

const updateHistory = merged(refreshHistory);
const updateRest = merged(async () => {
  // If the daemon has gone, Watch says so.
  const status = await refreshStatus().catch(() => null);
  if (!status) return;
  document.body.classList.toggle("classifier", status.modality === "image");
  if (status.modality === "image") return;
  followRevision(status.revision);
  await Promise.all([followStatus(status), refreshDrift()]);
});

showNoRisk();
showNoOutcome();
clearChat();
document.addEventListener("history-changed", updateHistory);
follow(() => {
  updateRest();
  updateHistory();
});
