// Why this head kept what it kept: SnapKV's votes, or the scores of H2O and TOVA.

import { card, el, exact, setText, swatch } from "./dom.js";
import { box, brokenAxis, outline, surface, write } from "./paint.js";
import { describeKey } from "./pointer.js";
import { currentRow, slotOf } from "./store.js";

export function reasonsPanel({ store, point }) {
  const sheet = surface("Why tokens are kept", point, describe);
  const keys = [swatch("window", "kept for its score"), swatch("good", "protected window"), swatch("evicted", "evicted")];
  const element = card("reasons", "Why these tokens stay", el(".legend", ...keys), sheet.element);
  let axis = null;

  function describe(x) {
    const [column, row, { selection }] = [axis?.at(x) ?? null, currentRow(store), store];
    if (column === null || !row) return null;
    if (!selection) return column < row.origins.length ? describeKey(store, row.origins[column], row) : null;
    const found = describeKey(store, column, row);
    found.lines.push(["raw vote", exact(selection.votes[column])], ["pooled vote", exact(selection.pooled[column])]);
    return found;
  }

  function votes({ pooled, votes: raw, kept, window }) {
    const older = kept.length - window;
    const cutOff = pooled.reduce((least, vote, i) => (i < older && kept[i] ? Math.min(least, vote) : least), Infinity);
    const hint = `The prompt's last ${window} tokens (the observation window) vote. Bars are pooled votes, dots this head's raw ones.`;
    const kind = (i) => (i >= older ? "good" : kept[i] ? "window" : "evicted");
    return { values: pooled, dots: raw, cutOff, kind, hint, name: "stream index", pointed: store.pointed ?? -1 };
  }

  function scores(row) {
    const { run } = store;
    const isProtected = (slot) => row.origins[slot] > row.index - run.protected;
    const cutOff = row.scores.reduce((least, score, slot) => (isProtected(slot) ? least : Math.min(least, score)), Infinity);
    const full = row.origins.length > run.budget;
    const victim = full ? row.scores.findIndex((score, slot) => score === cutOff && !isProtected(slot)) : -1;
    const kind = (slot) => (slot === victim ? "evicted" : isProtected(slot) ? "good" : "window");
    const hint = `Each bar is a key's score: ${run.scoreName}. Once the cache is full, the lowest goes after every step.`;
    const pointed = store.pointed === null ? -1 : slotOf(row, store.pointed);
    return { values: row.scores, cutOff: full ? cutOff : Infinity, kind, hint, name: "slot", pointed };
  }

  function draw(palette) {
    const chart = store.selection ? votes(store.selection) : scores(currentRow(store));
    setText(element.hint, chart.hint);
    const { pen, width, height } = sheet.begin();
    const [left, base] = [84, height - 20];
    const wide = width - left - 48;
    axis = brokenAxis(left, wide, 0, 0, chart.values.length - 1);
    const positive = [...chart.values].filter((value) => value > 0);
    const top = Math.ceil(Math.log10(positive.reduce((a, b) => Math.max(a, b), 1e-9)));
    const floor = Math.max(top - 8, Math.floor(Math.log10(positive.reduce((a, b) => Math.min(a, b), 10 ** top)) - 0.3));
    const y = (value) => base - (base - 8) * Math.max(0, Math.min(1, (Math.log10(value) - floor) / (top - floor)));
    for (let power = top; power >= floor; power -= Math.ceil((top - floor) / 5)) {
      box(pen, palette.line, left, y(10 ** power), wide, 1);
      write(pen, Math.abs(power) < 4 ? +(10 ** power).toPrecision(1) : `1e${power}`, left - 10, y(10 ** power), palette.muted, "right");
    }
    chart.values.forEach((value, i) => {
      const voter = chart.dots && chart.kind(i) === "good";
      const peak = voter ? 8 : y(value);
      pen.globalAlpha = voter ? 0.4 : 1;
      box(pen, palette[chart.kind(i)], axis.x(i), peak, Math.max(1, axis.narrow - 1), base - peak);
      if (chart.dots && !voter) box(pen, palette.ink, axis.x(i) + axis.narrow / 2 - 1.5, y(chart.dots[i]) - 1, 2, 2);
    });
    pen.globalAlpha = 1;
    if (Number.isFinite(chart.cutOff)) {
      box(pen, palette.ink, left, y(chart.cutOff), wide, 1);
      write(pen, "cut-off", left + wide + 6, y(chart.cutOff), palette.ink);
    }
    for (const tick of axis.ticks(60)) write(pen, tick, axis.x(tick) + axis.narrow / 2, height - 8, palette.ink, "center");
    write(pen, chart.name, left - 10, height - 8, palette.muted, "right");
    if (axis.has(chart.pointed)) outline(pen, palette.ink, axis.x(chart.pointed) - 1, 1, axis.narrow + 1, base, 1);
  }
  const applies = () => (store.selection ? store.step.index + 1 >= store.selection.kept.length : currentRow(store)?.scores);
  return { element, needs: ["step", "rows", "selection", "pointer"], applies, draw };
}
