// Long calls, one at a time, with their progress and a way to cancel.

import { call } from "./api.js";
import { byId, fill } from "./dom.js";

const flags = document.body.classList;
let current = null;

export const isBusy = () => flags.contains("busy");
export const canBegin = () => !isBusy() && !flags.contains("stale");

/** Gives `job` the means to make long calls, unless another job has them or the daemon is away. */
export async function begin(job) {
  if (!canBegin()) return;
  flags.add("busy");
  try {
    await job(run);
  } finally {
    flags.remove("busy");
  }
}

async function run(title, path, body, onProgress) {
  const request = { request_id: crypto.randomUUID(), ...body };
  const controller = new AbortController();
  const started = Date.now();
  const tick = () => fill("work-time", `${Math.round((Date.now() - started) / 1000)} s`);
  const clock = setInterval(tick, 1000);
  current = { id: request.request_id, onProgress };
  tick();
  fill("work-title", title);
  fill("work-stage");
  byId("work-progress").removeAttribute("value");
  byId("work-cancel").onclick = () => controller.abort();
  byId("work").hidden = false;
  try {
    return await call(path, request, controller.signal);
  } finally {
    clearInterval(clock);
    current = null;
    byId("work").hidden = true;
  }
}

/** Takes every Progress of the daemon's. That of other clients says why a call here is still waiting. */
export function noteProgress(progress) {
  if (!current) return;
  if (progress.request_id !== current.id) return fill("work-stage", "waiting for another request to end");
  fill("work-stage", progress.stage);
  byId("work-progress").value = progress.fraction;
  current.onProgress?.(progress);
}
