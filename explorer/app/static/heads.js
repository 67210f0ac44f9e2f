// Sink mass of every layer and head at the current step. A click picks the head.

import { card, el, exact, setText } from "./dom.js";
import { box, gradient, niceStep, outline, shade, surface, write } from "./paint.js";

const LEAST_CELL = 8; // pixels; a larger grid scrolls
const CARD_PIXELS = 62; // its heading, padding and axis

export function headsPanel({ store, send, point }) {
  const sheet = surface("Sink mass by layer and head", point, describe, press);
  const element = card("heads", "Sink mass by head", el(".pannable", sheet.element));
  const [left, top] = [44, 2];
  let [cell, shape, shown] = [[1, 1], "", ""];

  function headAt(x, y) {
    const [layer, head] = [Math.floor((x - left) / cell[0]), Math.floor((y - top) / cell[1])];
    return layer >= 0 && layer < store.run.layers && head >= 0 && head < store.run.heads ? [layer, head] : null;
  }
  const available = (layer, head) => store.status.heads?.has(`${layer}-${head}`) ?? true;
  function isFull(layer, head) {
    const { fullHeads, groups, heads } = store.run;
    return fullHeads?.some(([at, group]) => at === layer && group === Math.floor((head * groups) / heads));
  }

  function describe(x, y) {
    const [layer, head] = headAt(x, y) ?? [];
    if (layer === undefined) return null;
    const lines = [["sink mass", exact(store.step.sinkMass[layer * store.run.heads + head])]];
    if (store.run.fullHeads) lines.push(["holds", isFull(layer, head) ? "everything" : "sinks and a window"]);
    if (!available(layer, head)) lines.push(["map", "not in this file"]);
    return { title: `Layer ${store.run.layerNumbers[layer]}, head ${head}`, lines };
  }

  function press(x, y) {
    const found = headAt(x, y);
    if (found) send("head", ...found);
  }

  function draw(palette) {
    const { run, step, status } = store;
    const click = status.heads ? "Click a dotted head to see its map." : "Click a head to see its map.";
    setText(element.hint, run.fullHeads ? `${click} Green: full heads.` : click);
    const least = { minWidth: `${left + 50 + LEAST_CELL * run.layers}px`, minHeight: `${top + 18 + LEAST_CELL * run.heads}px` };
    if (shape !== (shape = `${run.layers} ${run.heads}`)) {
      Object.assign(sheet.element.style, least);
      element.parentElement.style.setProperty("--least-heads", `${CARD_PIXELS + LEAST_CELL * Math.min(run.heads, 16)}px`);
    }
    const { pen, width, height } = sheet.begin();
    const [wide, high] = [width - left - 50, height - top - 18];
    cell = [wide / run.layers, high / run.heads];
    if (shown !== (shown = `${store.layer} ${store.head} ${width}`)) {
      const frame = sheet.element.parentElement;
      const [x, y] = [left + store.layer * cell[0] - frame.scrollLeft, top + store.head * cell[1] - frame.scrollTop];
      if (x < 0 || x > frame.clientWidth - 8) frame.scrollLeft += x - frame.clientWidth / 2;
      if (y < 0 || y > frame.clientHeight - 8) frame.scrollTop += y - frame.clientHeight / 2;
    }
    const gap = Math.min(...cell) > 5 ? 1 : 0;
    step.sinkMass.forEach((mass, i) => {
      const [layer, head] = [Math.floor(i / run.heads), i % run.heads];
      const [x, y] = [Math.round(left + layer * cell[0]), Math.round(top + head * cell[1])];
      const [right, bottom] = [Math.round(left + (layer + 1) * cell[0]), Math.round(top + (head + 1) * cell[1])];
      box(pen, shade(palette.mass, mass), x, y, right - x - gap, bottom - y - gap);
      if (status.heads && available(layer, head)) box(pen, palette.ink, x + cell[0] / 2 - 2, y + cell[1] / 2 - 2, 3, 3);
    });
    for (const [layer, group] of run.fullHeads ?? []) {
      const tall = (cell[1] * run.heads) / run.groups;
      outline(pen, palette.good, left + layer * cell[0] + 0.5, top + group * tall + 0.5, cell[0] - 2, tall - 2, 2);
    }
    outline(pen, palette.ink, left + store.layer * cell[0] - 1, top + store.head * cell[1] - 1, cell[0] + 1, cell[1] + 1, 2);
    for (let layer = 0; layer < run.layers; layer += niceStep(30 / cell[0])) {
      write(pen, run.layerNumbers[layer], left + (layer + 0.5) * cell[0], height - 7, palette.muted, "center");
    }
    for (let head = 0; head < run.heads; head += niceStep(13 / cell[1])) {
      write(pen, head ? head : "head 0", left - 6, top + (head + 0.5) * cell[1], palette.muted, "right");
    }
    write(pen, "layer", left - 6, height - 8, palette.muted, "right");
    box(pen, gradient(pen, palette.mass, top, high), left + wide + 6, top, 8, high);
    write(pen, "100%", left + wide + 18, top + 5, palette.muted);
    write(pen, "0%", left + wide + 18, top + high - 5, palette.muted);
  }
  return { element, needs: ["step", "restart"], draw };
}
