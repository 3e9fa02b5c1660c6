// What the plots share: the page's colours, a 3D scene that the keyboard can turn, and text that stays text.

import { byId } from "./dom.js";

const TURN = Math.PI / 18;
const ZOOM = 1.15;
// Each key's turn about the vertical, its tilt, and its change of size.
const MOVES = {
  ArrowLeft: [-TURN, 0, 1],
  ArrowRight: [TURN, 0, 1],
  ArrowUp: [0, TURN, 1],
  ArrowDown: [0, -TURN, 1],
  "+": [0, 0, ZOOM],
  "-": [0, 0, 1 / ZOOM],
};

const style = getComputedStyle(document.documentElement);
export const colour = (name) => style.getPropertyValue(`--${name}`);

/** Plotly reads its labels as a subset of HTML, links included. */
export const literal = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

export function draw(id, description, traces, layout) {
  const font = { family: style.fontFamily, size: 12, color: colour("dim") };
  const shared = {
    font,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 0, r: 0, t: 0, b: 0 },
    showlegend: false,
    hoverlabel: { bgcolor: colour("raised"), bordercolor: colour("line"), font: { ...font, color: colour("ink") } },
    uirevision: id,
  };
  byId(id).ariaLabel = description;
  return Plotly.react(
    id,
    traces,
    { ...shared, ...layout },
    { displayModeBar: false, responsive: true, scrollZoom: false },
  );
}

/** Of two annotations that collide from where the camera stands, the later is hidden. */
export function drawScene(id, description, traces, scene) {
  const plot = byId(id);
  if (!plot.layout) {
    plot.onkeydown = move;
    new MutationObserver(() => thinLabels(plot)).observe(plot, { childList: true, subtree: true });
  }
  const camera = plot.layout?.scene.camera ?? scene.camera;
  const help = "Arrow keys turn it, and plus and minus zoom.";
  return draw(id, `${description} ${help}`, traces, { scene: { dragmode: "turntable", ...scene, camera } });
}

/** [x, y, z] points as a trace's coordinates. A null breaks a line. */
export const coordinates = (points) =>
  Object.fromEntries([..."xyz"].map((axis, i) => [axis, points.map((point) => point && point[i])]));

function thinLabels(plot) {
  const labels = [...plot.querySelectorAll(".annotation-text")].map((label) => [label, label.getBoundingClientRect()]);
  const taken = [];
  for (const [label, box] of labels) {
    const free = taken.every(
      (t) => t.right < box.left || box.right < t.left || t.bottom < box.top || box.bottom < t.top,
    );
    label.style.visibility = free ? "" : "hidden";
    if (free) taken.push(box);
  }
}

function move(event) {
  if (!(event.key in MOVES) || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  const [turn, tilt, zoom] = MOVES[event.key];
  const { camera, aspectratio } = event.currentTarget.layout.scene;
  const { x, y, z } = camera.eye;
  const distance = Math.hypot(x, y, z);
  const around = Math.atan2(y, x) + turn;
  const up = Math.max(-1.4, Math.min(1.4, Math.atan2(z, Math.hypot(x, y)) + tilt));
  const level = distance * Math.cos(up);
  const eye = { x: level * Math.cos(around), y: level * Math.sin(around), z: distance * Math.sin(up) };
  const size = { x: aspectratio.x * zoom, y: aspectratio.y * zoom, z: aspectratio.z * zoom };
  Plotly.relayout(event.currentTarget, { "scene.camera.eye": eye, "scene.aspectratio": size });
}
