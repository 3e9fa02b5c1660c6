// The forget vectors of the active edits, with the located target and the names around it.

import { call } from "./api.js";
import { byId, count, el, fill, percent, sentence, shorten } from "./dom.js";
import { colour, coordinates, drawScene, literal } from "./plots.js";

// In the order in which their labels get room.
const GROUPS = {
  target: { name: "Target", tone: "warm", mark: "◆", symbol: "diamond", size: 6.5 },
  overlap: { name: "Overlapping edit", tone: "bad", mark: "■", symbol: "square", size: 5.5 },
  edit: { name: "Edit", tone: "edit", mark: "■", symbol: "square", size: 5.5 },
  neighbour: { name: "Neighbour", tone: "good", mark: "●", symbol: "circle", size: 3.5 },
  related: { name: "Related term", tone: "warm", mark: "●", symbol: "circle", size: 3.5 },
};
const LANDMARKS = 8;
const LABELS_A_GROUP = 10;

let latest = 0;

/** `target` is a LocateRequest, and the rest are fields of its response. Any may be missing. */
export async function showMap(target, { related_terms = [], neighbours = [], overlaps = [] } = {}) {
  const turn = ++latest;
  const [related, near] = [related_terms, neighbours].map((terms) =>
    terms.slice(0, LANDMARKS).map((term) => term.text),
  );
  const found = await call("map-targets", { target, landmarks: [...related, ...near] }).catch((failure) => failure);
  if (turn !== latest) return;
  const groupOf = ({ role, text, ablation_id }) => {
    if (role === "landmark") return related.includes(text) ? "related" : "neighbour";
    return overlaps.some((overlap) => overlap.ablation_id === ablation_id) ? "overlap" : role;
  };
  const points = (found.points ?? [])
    .map((point) => ({ ...point, group: GROUPS[groupOf(point)] }))
    // The target's own edit, once it is made, would only hide it.
    .filter(({ group, text }, _, all) => !(target && group === GROUPS.edit && text === all[0].text))
    // So would a landmark hide the edit of the same name.
    .filter(({ role, text }, _, all) => role !== "landmark" || !all.some((p) => p.role === "edit" && p.text === text));
  const groups = Object.values(GROUPS).filter((group) => points.some((point) => point.group === group));
  plot(points, groups);
  const entry = ({ name, tone, mark }) => el("li", el(`span.toned.${tone}`, { ariaHidden: true }, mark), ` ${name}`);
  fill("map-key", groups.map(entry));
  fill("map-note", found instanceof Error ? `${sentence(found.message)}.` : note(found));
}

function note({ points, variance_shown, edits_left_out }) {
  if (!points.length) return "No edits yet. Each one's forget vector will appear here, beside your next target.";
  const left = edits_left_out ? ` Left out: ${count(edits_left_out, "edit")}.` : "";
  return `Forget vectors, on three axes that hold ${percent(variance_shown)} of their spread.${left}`;
}

function plot(points, groups) {
  // The two widest components lie across the screen, and the third in depth.
  const at = ({ position: [first, second, third] }) => [first, third, second];
  const of = (group) => points.filter((point) => point.group === group);
  const hover = ({ text, cosine, role }) =>
    literal(shorten(text)) + (cosine === undefined || role === "target" ? "" : `<br>cosine ${cosine.toFixed(2)}`);
  const markers = groups.map((group) => ({
    type: "scatter3d",
    mode: "markers",
    name: group.name,
    ...coordinates(of(group).map(at)),
    hovertext: of(group).map(hover),
    hoverinfo: "text",
    marker: { color: colour(group.tone), symbol: group.symbol, size: group.size },
  }));
  const ties = (group, width, opacity) => ({
    type: "scatter3d",
    mode: "lines",
    ...coordinates(of(group).flatMap((point) => [at(points[0]), at(point), null])),
    line: { color: colour(group.tone), width },
    opacity,
    hoverinfo: "skip",
  });
  const label = (point) => {
    const [x, y, z] = at(point);
    const plain = { x, y, z, text: literal(shorten(point.text, 24)), showarrow: false };
    if (point.role === "landmark") return { ...plain, font: { size: 11 }, yshift: 12 };
    const font = { size: 13, weight: 600, color: colour(point.group.tone) };
    if (point.group === GROUPS.overlap) return { ...plain, font, yshift: -19 };
    // The blank line lies over the marker, and keeps lesser labels off it.
    return { ...plain, text: `${plain.text}<br>&nbsp;`, font, yshift: 10 };
  };
  // Without one point that is drawn, Plotly leaves the grid out too.
  const anchor = { type: "scatter3d", mode: "markers", x: [0], y: [0], z: [0], opacity: 0, hoverinfo: "skip" };
  const traces = [anchor, ties(GROUPS.related, 2, 0.35), ties(GROUPS.overlap, 5, 1), ...markers];
  const distance = Math.max(1, (1.7 * byId("map").clientHeight) / byId("map").clientWidth);
  drawScene("map", `A map of ${count(points.length, "forget vector")}.`, traces, {
    ...box(points.map(at)),
    camera: { eye: { x: 0.5 * distance, y: -1.95 * distance, z: 0.5 * distance }, center: { x: 0, y: 0, z: -0.08 } },
    annotations: groups.flatMap((group) => of(group).slice(0, LABELS_A_GROUP).map(label)),
  });
}

/** A box of one shape that just holds the points, on one scale for all axes so that distances stay true. */
function box(positions) {
  const shape = [1.9, 1.14, 1.14];
  const extents = shape.map((_, i) => [
    Math.min(0, ...positions.map((p) => p[i])),
    Math.max(0, ...positions.map((p) => p[i])),
  ]);
  const scale = 1.15 * Math.max(0.2, ...extents.map(([low, high], i) => (high - low) / shape[i]));
  const axis = (i) => {
    const [middle, half] = [(extents[i][0] + extents[i][1]) / 2, (scale * shape[i]) / 2];
    return {
      range: [middle - half, middle + half],
      tick0: middle - 0.999 * half,
      dtick: 0.379 * scale,
      title: { text: "" },
      showticklabels: false,
      showspikes: false,
      zeroline: false,
      gridcolor: colour("line"),
    };
  };
  const [x, y, z] = shape;
  return { xaxis: axis(0), yaxis: axis(1), zaxis: axis(2), aspectmode: "manual", aspectratio: { x, y, z } };
}
