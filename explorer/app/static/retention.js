// How the kept tokens differ between heads: a row for each key-value head of each layer.

import { card, percent, setText } from "./dom.js";
import { box, brokenAxis, niceStep, surface, write } from "./paint.js";
import { groupLine } from "./store.js";

/** Draws a triangle whose tip is at x, y. Rows may be too thin for an outline. */
function arrowhead(pen, colour, x, y, toBase) {
  pen.fillStyle = colour;
  pen.beginPath();
  pen.moveTo(x, y);
  pen.lineTo(x + toBase, y - 4);
  pen.lineTo(x + toBase, y + 4);
  pen.fill();
}

export function retentionPanel({ store, send, point }) {
  const sheet = surface("Kept tokens by head", point, describe, press);
  const element = card("retention", "What each head keeps", sheet.element);
  const left = 46;
  let [axis, rowHeight] = [null, 1];

  function headAt(y) {
    const { layers, groups, heads } = store.run;
    const line = Math.floor(y / rowHeight);
    return line >= 0 && line < layers * groups ? { line, layer: Math.floor(line / groups), head: ((line % groups) * heads) / groups } : null;
  }

  function describe(x, y) {
    const [found, column, { retention }] = [headAt(y), axis?.at(x) ?? null, store];
    if (!found || column === null || !retention) return null;
    const origin = column * retention.width;
    const tokens = retention.width > 1 ? `${origin} to ${origin + retention.width - 1}` : origin;
    const lines = [["stream index", tokens], ["kept", percent(retention.held[found.line * retention.columns + column] / 255)]];
    return { title: `Layer ${store.run.layerNumbers[found.layer]}, head ${found.head}`, lines, origin };
  }

  function press(_, y) {
    const found = headAt(y);
    if (found) send("head", found.layer, found.head);
  }

  function draw(palette) {
    const { retention, run } = store;
    setText(element.hint, "One row per key-value head. Click a row to pick it.");
    const { pen, width, height } = sheet.begin();
    const [wide, high] = [width - left - 8, height - 20];
    axis = brokenAxis(left, wide, 0, 0, retention.columns - 1);
    rowHeight = high / (run.layers * run.groups);
    box(pen, palette.stripes, left, 0, wide, high);
    retention.held.forEach((share, i) => {
      if (!share) return;
      pen.globalAlpha = share / 255;
      box(pen, palette.window, axis.x(i % retention.columns), Math.floor(i / retention.columns) * rowHeight, axis.narrow + 0.4, rowHeight + 0.4);
    });
    pen.globalAlpha = 1;
    const picked = (groupLine(store) + 0.5) * rowHeight;
    arrowhead(pen, palette.ink, left, picked, -5);
    arrowhead(pen, palette.ink, left + wide + 1, picked, 7);
    for (let layer = 0; layer < run.layers; layer += niceStep(16 / (rowHeight * run.groups))) {
      write(pen, `${layer ? "" : "layer "}${run.layerNumbers[layer]}`, left - 6, Math.max(6, (layer + 0.5) * run.groups * rowHeight), palette.muted, "right");
    }
    for (const tick of axis.ticks(50)) write(pen, tick * retention.width, axis.x(tick), height - 8, palette.ink, "center");
  }
  return { element, needs: ["retention", "restart"], applies: () => store.retention, draw };
}
