// Drift from the base model, at each revision that has been measured. The daemon keeps each as a capture.

import { call, list } from "./api.js";
import { byId, count, el, fill, sentence, signed } from "./dom.js";
import { colour, draw } from "./plots.js";
import { begin } from "./work.js";

const PREFIX = "console-revision-";
const ALERTS_SHOWN = 5;

let captures = [];
let alerts = { revision: null, found: [] };

export async function refreshDrift() {
  try {
    captures = (await list("list-captures", "captures")).filter(({ name }) => name.startsWith(PREFIX));
    fill("drift-note", captures.length ? summary(captures.at(-1)) : "No revision has been measured yet.");
  } catch (failure) {
    captures = [];
    fill("drift-note", `${sentence(failure.message)}.`);
  }
  plot();
}

export async function measureIfWanted(run, revision) {
  if (byId("measure-each").checked && byId("drift").checkVisibility()) await measure(run, () => revision);
}

async function measure(run, revisionNow) {
  try {
    const name = PREFIX + (await revisionNow());
    const capture = captures.some((one) => one.name === name) ? "" : name;
    const drift = await run("Measuring drift", "drift", { capture });
    alerts = { revision: drift.revision, found: drift.alerts };
    await refreshDrift();
  } catch (failure) {
    if (failure.status !== "CANCELLED") fill("drift-note", el("p.text.toned.bad", `${sentence(failure.message)}.`));
  }
}

const toneOf = ({ should_stop, alert_count }) => (should_stop ? "bad" : alert_count ? "warm" : "good");

function summary(capture) {
  const { revision, overall, alert_count } = capture;
  const found = alerts.revision === revision ? alerts.found.slice(0, ALERTS_SHOWN) : [];
  return [
    el(
      "p",
      `Revision ${revision}: sentinels ${overall.angle.toFixed(1)}° from the base model's, `,
      el(`span.toned.${toneOf(capture)}`, alert_count ? `${count(alert_count, "alert")}.` : "no alerts."),
    ),
    el(
      "ul",
      found.map(({ message, critical }) => el(`li.text.toned.${critical ? "bad" : "warm"}`, message)),
    ),
  ];
}

function plot() {
  const hover = ({ revision, overall, alert_count }) =>
    [
      `Revision ${revision}: ${count(alert_count, "alert")}`,
      `angle ${overall.angle.toFixed(2)}°`,
      `convergence ${signed(overall.convergence_drift, 3)}`,
      `norm ${signed(overall.norm_drift_pct)}%`,
    ].join("<br>");
  const [x, y] = [captures.map((one) => one.revision), captures.map((one) => one.overall.angle)];
  const last = Math.max(3, ...x);
  const axis = { gridcolor: colour("line"), zeroline: false, fixedrange: true };
  // Revision 0 is the baseline itself.
  const line = { x: [0, ...x], y: [0, ...y], mode: "lines", line: { color: colour("dim"), width: 1.5, dash: "dot" } };
  const marker = { size: 9, color: captures.map((one) => colour(toneOf(one))) };
  draw(
    "drift",
    `Mean angle by revision. ${x.map((revision, i) => `${revision}: ${y[i].toFixed(1)}°`).join(", ")}`,
    [
      { ...line, hoverinfo: "skip" },
      { x, y, mode: "markers", marker, hovertext: captures.map(hover), hoverinfo: "text", cliponaxis: false },
    ],
    {
      margin: { l: 38, r: 8, t: 8, b: 38 },
      xaxis: {
        ...axis,
        showgrid: false,
        title: { text: "Revision", font: { size: 12 } },
        range: [-0.03 * last, 1.03 * last],
        dtick: Math.ceil(last / 8),
      },
      yaxis: { ...axis, ticksuffix: "° ", nticks: 5, range: [0, 1.15 * Math.max(1, ...y)] },
    },
  );
}

byId("measure").onclick = () => begin((run) => measure(run, async () => (await call("get-status")).revision));
