// @ts-check
// Which cached tokens act as sinks, wherever they stand, and what marks them in each layer.

/** @import { Page, Palette, Reading, Sinks } from "./types" */
import { card, el, exact, percent, setText, visible, whole } from "./dom.js";
import { box, fitted, gradient, niceStep, shade, surface, write, writeUp } from "./paint.js";
import { absence } from "./store.js";

/** @type {["received" | "keyNorms" | "valueNorms" | "hiddenSizes", string][]} */
const MEASURES = [
  ["received", "attention received"],
  ["keyNorms", "key norm"],
  ["valueNorms", "value norm"],
  ["hiddenSizes", "hidden state"],
];
const SINKS_MARGIN = { left: 30, right: 64, top: 150 };

/** @param {ArrayLike<number>} values */
function medianOf(values) {
  const sorted = Float32Array.from(values).filter(Number.isFinite).sort();
  return sorted[sorted.length >> 1];
}

/** Each value over the median of its layer. @param {Float32Array} values @param {number} count */
function againstMedian(values, count) {
  const medians = Array.from({ length: values.length / count }, (_, at) =>
    medianOf(values.subarray(at * count, (at + 1) * count)),
  );
  return values.map((value, i) => value / medians[Math.floor(i / count)]);
}

/** One token's values, by layer. @param {Float32Array} values @param {number} count @param {number} column */
const ofToken = (values, count, column) => values.filter((_, i) => i % count === column);
/** @param {Float32Array} values */
const meanOf = (values) => values.reduce((sum, value) => sum + (value || 0), 0) / values.length;
/** @param {number} ratio */
const times = (ratio) =>
  Number.isFinite(ratio) ? `×${ratio < 9.95 ? +ratio.toPrecision(2) : whole(Math.round(ratio))}` : "–";

/** @param {Page} page */
export function sinksPanel({ store, point }) {
  const sheet = surface("Attention received, norms and hidden states, by token and layer", point, describe);
  const ranking = el("table");
  const note = el(
    "p.hint",
    "Norms are against the shown tokens' median: in a typical layer, and for the hidden state in the layer where it stands out most.",
  );
  const body = el(".beside", sheet.element, el("aside.table", el("h4", "Strongest sinks"), ranking, note));
  const element = card("sinks", "Sink tokens", body);
  let [cell, band] = [1, 1];

  /** @type {(x: number, y: number) => Reading | null} */
  function describe(x, y) {
    const { sinks, run } = store;
    const [column, down] = [Math.floor((x - SINKS_MARGIN.left) / cell), y - SINKS_MARGIN.top];
    if (!sinks || !(column >= 0 && column < sinks.origins.length)) return null;
    const [title, count] = [visible(sinks.labels[column]), sinks.origins.length];
    /** @type {Reading["lines"]} */
    const lines = [["stream index", sinks.origins[column]]];
    if (down < 0)
      return { title, lines: [...lines, [MEASURES[0][1], exact(meanOf(ofToken(sinks.received, count, column)))]] };
    const layer = Math.floor((((down % band) - 20) * run.layers) / (band - 24));
    if (layer < 0 || layer >= run.layers) return null;
    lines.push(["layer", run.layerNumbers[layer]]);
    for (const [key, name] of MEASURES) lines.push([name, exact(sinks[key]?.[layer * count + column])]);
    return { title, lines };
  }

  /** @param {Sinks} sinks @param {number[]} means */
  function rank(sinks, means) {
    const count = means.length;
    const [keys, values, hidden] = [sinks.keyNorms, sinks.valueNorms, sinks.hiddenSizes].map(
      (x) => x && againstMedian(x, count),
    );
    const strongest = [...means.keys()].sort((a, b) => means[b] - means[a]).slice(0, 12);
    const rows = strongest.map((i) => [
      visible(sinks.labels[i]),
      whole(sinks.origins[i]),
      percent(means[i]),
      ...[keys, values].map((each) => times(each ? medianOf(ofToken(each, count, i)) : Number.NaN)),
      times(hidden ? Math.max(...ofToken(hidden, count, i)) : Number.NaN),
    ]);
    /** @type {(tag: string, cells: string[]) => HTMLElement} */
    const line = (tag, cells) => el("tr", ...cells.map((text) => el(tag, text)));
    ranking.replaceChildren(
      line("th", ["token", "index", "attention", "key", "value", "hidden"]),
      ...rows.map((row) => line("td", row)),
    );
  }

  /** @param {Palette} palette */
  function draw(palette) {
    const { sinks, run } = store;
    body.hidden = !sinks?.origins.length;
    if (!sinks) return setText(element.hint, absence(store));
    const { origins, labels, index, queries, near, held } = sinks;
    const count = origins.length;
    if (!count) return setText(element.hint, `No cached token is ${near} steps old yet.`);
    const from = queries > 1 ? `queries ${whole(index + 1 - queries)} to ${whole(index)}` : `query ${whole(index)}`;
    const sentences = [
      `Each bar is the mean attention that a cached token gets from ${from}.`,
      `A query counts only if it comes at least ${near} tokens later.`,
    ];
    if (count < held) sentences.push(`Of ${whole(held)} tokens, only the strongest, first and newest are shown.`);
    setText(element.hint, sentences.join(" "));
    const means = labels.map((_, i) => meanOf(ofToken(sinks.received, count, i)));
    rank(sinks, means);

    const { pen, width, height } = sheet.begin();
    const { left, right, top } = SINKS_MARGIN;
    cell = Math.min(28, (width - left - right) / count);
    const expectsHidden = sinks.hiddenSizes || run.recomputes; // or else only their caption needs room
    band = expectsHidden ? (height - top) / MEASURES.length : (height - top - 20) / (MEASURES.length - 1);
    const [most, every, end] = [Math.max(...means), Math.ceil(11 / cell), left + cell * count];
    for (const [i, origin] of origins.entries()) {
      const [x, tall] = [left + i * cell, Math.max(1, 64 * Math.sqrt(means[i] / most))];
      box(pen, origin < run.sinks ? palette.sink : palette.window, x, 68 - tall, Math.max(1, cell - 1), tall);
      if (i % every) continue;
      writeUp(pen, fitted(visible(labels[i]).trim(), 44), x + cell / 2, 72, palette.ink);
      writeUp(pen, origin, x + cell / 2, top, palette.muted, "left");
    }
    for (const part of [1, 0.5]) write(pen, percent(most * part * part), end + 8, 70 - 64 * part, palette.muted);

    for (const [line, [key, name]] of MEASURES.entries()) {
      const [values, y, high] = [sinks[key], top + line * band + 20, band - 24];
      const lacking = run.recomputes ? ": computing…" : run.live ? ": cannot be recomputed" : ": not in a saved run";
      write(
        pen,
        `${name}${!values ? lacking : line ? ", against each layer's median" : ", by layer"}`,
        left,
        y - 8,
        palette.ink,
      );
      if (!values) continue;
      const logs = (line ? againstMedian(values, count) : values).map(Math.log10);
      const reach = Math.max(0.3, ...logs.filter(Number.isFinite).map(Math.abs));
      const [ramp, tall] = [line ? palette.ratio : palette.attention, high / run.layers];
      for (const [i, log] of logs.entries()) {
        const colour = Number.isNaN(log) ? palette.stripes : shade(ramp, line ? 0.5 + log / reach / 2 : 1 + log / 4);
        box(pen, colour, left + (i % count) * cell, y + Math.floor(i / count) * tall, cell + 0.4, tall + 0.4);
      }
      for (let layer = 0; layer < run.layers; layer += niceStep(16 / tall)) {
        write(pen, run.layerNumbers[layer], left - 6, y + (layer + 0.5) * tall, palette.muted, "right");
      }
      box(pen, gradient(pen, ramp, y, high), end + 8, y, 8, high);
      const marks = line ? [times(10 ** reach), "×1", times(10 ** reach).replace("×", "÷")] : ["100%", "1%", "0.01%"];
      for (const [i, words] of marks.entries())
        write(pen, words, end + 20, y + 5 + (i * (high - 10)) / 2, palette.muted);
    }
  }
  return { element, tab: "Sink tokens", needs: ["sinks"], draw };
}
