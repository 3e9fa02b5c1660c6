// The model as a stack of layers, each as wide and as bright as its causal score.

import { el, fill, spans, table } from "./dom.js";
import { colour, coordinates, drawScene } from "./plots.js";

const CORNERS = [
  [-1, -1],
  [1, -1],
  [1, 1],
  [-1, 1],
];
// A slab's twelve triangles, over its four lower and four upper corners.
const TRIANGLES = [
  [0, 2, 1],
  [0, 3, 2],
  [4, 5, 6],
  [4, 6, 7],
  [0, 1, 5],
  [0, 5, 4],
  [1, 2, 6],
  [1, 6, 5],
  [2, 3, 7],
  [2, 7, 6],
  [3, 0, 4],
  [3, 4, 7],
];
const HEAT = [
  [0, "#2f4568"],
  [0.25, "#8a55b8"],
  [0.5, "#e2607a"],
  [0.8, "#ffb454"],
  [1, "#ffe9a8"],
];
const BAR = [1.08, -1.08];
const LABELLED = 5;

const share = (score) => `${Number((100 * score).toPrecision(2))}%`;

export function showUnlit(depth) {
  stack(`The model's ${depth} layers.`, Array(depth).fill(null), []);
  fill("layers-note", `Locate a target to light up the ${depth} layers by their part in recalling it.`);
  fill("layer-scores");
}

/** `chosen` are the layers that the method would start from. */
export function showLayers(located, chosen) {
  const scores = located.layer_scores.map((one) => one.score);
  const note = located.layers.length
    ? "Wider and brighter: more of the answer is lost when that layer is silenced."
    : "The model gave no answer about this target that could be traced.";
  const edited = located.layers.length ? chosen : [];
  stack(`Causal scores by layer. The highest are in layers ${spans(located.layers)}.`, scores, edited);
  const start = el("span.toned.good", `An edit would start from the layers at the bar: ${spans(edited)}.`);
  fill("layers-note", note, " ", edited.length > 0 && start);
  const rows = scores.map((score, layer) => [layer, share(score)]);
  fill("layer-scores", el("details", el("summary", "Scores as a table"), table(["Layer", "Causal score"], rows)));
}

function stack(description, scores, marked) {
  const depth = scores.length;
  const highest = Math.max(...scores, Number.MIN_VALUE);
  const heat = scores.map((score) => Math.max(0, score) / highest);
  const reach = (layer) => 0.5 + 0.5 * heat[layer];
  const thickness = Math.min(0.45, depth / 40);
  const ring = (layer, z) => CORNERS.map(([x, y]) => [x * reach(layer), y * reach(layer), z]);
  const vertices = scores.flatMap((_, layer) => [...ring(layer, layer - thickness), ...ring(layer, layer)]);
  const triangles = scores.flatMap((_, layer) => TRIANGLES.map((corners) => corners.map((i) => 8 * layer + i)));
  const perVertex = (value) => scores.flatMap((_, layer) => Array(8).fill(value(layer)));
  const name = (layer) => `Layer ${layer}${scores[layer] === null ? "" : ` · ${share(scores[layer])}`}`;

  const slabs = {
    type: "mesh3d",
    ...coordinates(vertices),
    ...Object.fromEntries([..."ijk"].map((key, corner) => [key, triangles.map((triangle) => triangle[corner])])),
    intensity: perVertex((layer) => heat[layer]),
    text: perVertex(name),
    hoverinfo: "text",
    colorscale: HEAT,
    cmin: 0,
    cmax: 1,
    showscale: false,
    flatshading: true,
    lighting: { ambient: 0.55, diffuse: 0.6, specular: 0, fresnel: 0, facenormalsepsilon: 0 },
    lightposition: { x: -1500, y: 9000, z: 0 },
  };
  const ends = marked.flatMap((layer) => [[...BAR, layer - 0.5], [...BAR, layer + 0.5], null]);
  const line = { color: colour("good"), width: 7 };
  const bar = { type: "scatter3d", mode: "lines", ...coordinates(ends), line, hoverinfo: "skip" };

  const label = (layer, side, color) => ({
    x: -side * reach(layer),
    y: side * reach(layer),
    z: layer,
    text: name(layer),
    showarrow: false,
    xanchor: side > 0 ? "left" : "right",
    xshift: 6 * side,
    font: { color },
  });
  const peaks = [...scores.keys()].filter((layer) => heat[layer] > 0.1).sort((a, b) => scores[b] - scores[a]);
  const annotations = [
    ...[0, depth - 1].map((layer) => ({
      ...label(layer, -1, colour("dim")),
      x: BAR[0],
      y: BAR[1],
      text: `Layer ${layer}`,
    })),
    ...peaks.slice(0, LABELLED).map((layer) => label(layer, 1, colour("ink"))),
  ];
  const hidden = { visible: false, showspikes: false };
  drawScene("layers", description, [slabs, bar], {
    xaxis: { ...hidden, range: [-1.15, 1.15] },
    yaxis: { ...hidden, range: [-1.15, 1.15] },
    zaxis: { ...hidden, range: [-1, depth] },
    aspectmode: "manual",
    aspectratio: { x: 0.9, y: 0.9, z: 1.7 },
    camera: {
      eye: { x: 1.8, y: 1.5, z: 0.62 },
      center: { x: -0.06, y: 0.07, z: -0.06 },
      projection: { type: "orthographic" },
    },
    annotations,
  });
}
