// The attention map of one head: a row for each query, a column for each key.

import { card, checkbox, el, picker, setText } from "./dom.js";
import { box, brokenAxis, drawLevels, gradient, niceStep, outline, surface, write, writeUp } from "./paint.js";
import { describeKey, tickLabel } from "./pointer.js";
import { absence, slotOf, stretches } from "./store.js";

const MAP_MARGIN = { left: 104, right: 62, top: 10, bottom: 66 };
const DECADES = 4;

export function mapPanel({ store, send, point, offer, redraw, view }) {
  Object.assign(view, { bySlot: false, logits: false, log: true, withoutSinks: false, zoomed: false, ...view });
  const set = (values) => (Object.assign(view, values), redraw("rows"));
  const pick = () => send("head", +layers.select.value, +heads.select.value);
  const [layers, heads] = [picker("Layer", [], pick), picker("Head", [], pick)];
  const scales = [["log", "attention, log"], ["linear", "attention"], ["logits", "logits"]];
  // The second of two maps follows the first one's tools.
  const tools = !store.beside ? el(".tools") : el(
    ".tools",
    layers,
    heads,
    picker("Keys by", [["index", "stream index"], ["slot", "cache slot"]], (by) => set({ bySlot: by === "slot" }), view.bySlot && "slot"),
    picker("Show", scales, (scale) => set({ logits: scale === "logits", log: scale === "log" }), view.logits ? "logits" : !view.log && "linear"),
    checkbox("Ignore sinks", view.withoutSinks, (withoutSinks) => set({ withoutSinks })),
    checkbox("Zoom", view.zoomed, (zoomed) => set({ zoomed })),
  );
  const sheet = surface("Attention map", point, describe, (x, y, how) => offer(store, describe(x, y)?.origin, how));
  const element = card("map", "Attention map", tools, sheet.element);
  let drawn = null;

  function describe(x, y) {
    const row = drawn && store.rows.get(drawn.first + Math.floor((y - MAP_MARGIN.top) / drawn.rowHeight));
    const column = row && row.index >= drawn.first && row.index <= store.step.index ? drawn.axis.at(x) : null;
    const origin = view.bySlot ? row?.origins[column] : column;
    return column === null || !(origin <= row.index) ? null : describeKey(store, origin, row);
  }

  function fillPicker({ select }, names, value) {
    if ([...select.options].map(({ text }) => text).join() !== names.join()) {
      select.replaceChildren(...names.map((name, i) => new Option(name, i)));
    }
    if (select.selectedIndex !== value) select.selectedIndex = value;
  }

  function draw(palette) {
    const { run, step } = store;
    fillPicker(layers, run.layerNumbers, store.layer);
    fillPicker(heads, [...Array(run.heads).keys()], store.head);
    const reading = view.logits ? "Each row's logits are relative to its largest." : "Each row is a token looking back, newest at the bottom.";
    setText(element.hint, `${reading} ${run.knockouts.length ? "Red is knocked out." : "Striped cells were evicted."}`);
    const { pen, width, height } = sheet.begin();
    const { left, top, right, bottom } = MAP_MARGIN;
    const area = { left, top, width: Math.floor(width - left - right), height: height - top - bottom };
    const count = Math.min(view.zoomed ? 20 : run.mapRows, Math.max(step.index + 1, 20));
    const first = Math.max(0, step.index + 1 - count);
    const rowsOf = (lane) => Array.from({ length: count }, (_, i) => first + i <= step.index && lane.rows.get(first + i));
    const rows = rowsOf(store);
    const newest = rows[step.index - first];
    drawn = null;
    if (area.width < 50) return;
    if (!newest) return write(pen, absence(store), width / 2, height / 2, palette.muted, "center");

    const held = rows.filter(Boolean);
    const lead = run.massTokens;
    const oldest = Math.min(...held.map((row) => row.origins.find((origin) => origin >= lead) ?? lead));
    const last = view.bySlot ? Math.max(...held.map((row) => row.origins.length)) - 1 : step.index;
    const axis = brokenAxis(left, area.width, lead, view.bySlot ? 0 : oldest, Math.max(last, 19));
    const rowHeight = area.height / count;
    const lanes = [store, store.other].filter(Boolean); // two maps share one scale
    const scale = colourScale(lanes.flatMap((lane) => rowsOf(lane).filter(Boolean).map((row) => logsOf(row, lane.run.massTokens))), view);
    drawn = { axis, first, rowHeight };

    if (!view.bySlot) drawEvicted(pen, palette, rows, axis, area, rowHeight);
    const levels = rasterize(rows, axis, area, scale, view.bySlot);
    drawLevels(pen, palette.attention, levels, area.width, left, top, area.width, area.height);
    if (run.knockouts.length) drawKnockouts(pen, palette, store, rows, axis, top, rowHeight, view.bySlot);
    outline(pen, palette.line, left - 0.5, top - 0.5, area.width + 1, area.height + 1, 1);
    if (axis.gap) box(pen, palette.card, axis.x(axis.resume) - axis.gap + 1, top - 2, axis.gap - 2, area.height + 4);

    const lacking = rows.findIndex(Boolean) * rowHeight;
    if (lacking > 14) write(pen, absence(store), left + area.width / 2, top + lacking / 2, palette.muted, "center");

    const every = niceStep(13 / rowHeight);
    for (let index = Math.ceil(first / every) * every; index <= step.index; index += every) {
      const y = top + (index - first + 0.5) * rowHeight;
      write(pen, tickLabel(store, index, left - 14 - 7 * String(step.index).length), left - 6, y, palette.ink, "right");
      write(pen, index, 0, y, palette.muted);
    }
    drawKeyAxis(pen, palette, store, newest, axis, top + area.height, view.bySlot);
    drawColourBar(pen, palette, scale, left + area.width + 12, top, area.height);
    const column = store.pointed === null ? -1 : view.bySlot ? slotOf(newest, store.pointed) : store.pointed;
    if (axis.has(column)) outline(pen, palette.ink, axis.x(column), top, axis.width(column), area.height, 1);
  }
  return { element, needs: ["rows", "step", "pointer"], draw };
}

/** A row's log probabilities, with their range over all keys and over those after the sinks. */
function logsOf(row, lead) {
  if (row.logs) return row.logs;
  const values = row.logAttention;
  const [all, others] = [[Infinity, -Infinity], [Infinity, -Infinity]];
  values.forEach((log, slot) => {
    if (log === -Infinity) return;
    widen(all, log);
    if (row.origins[slot] >= lead) widen(others, log);
  });
  return (row.logs = { values, all, others });
}

function widen(range, value) {
  if (value < range[0]) range[0] = value;
  if (value > range[1]) range[1] = value;
}

/** A cell's place on the colour bar is `(value + offset) / span`; `label` words such a place. */
function colourScale(rows, view) {
  let [low, high] = [Infinity, -Infinity];
  for (const logs of rows) {
    const [least, most] = logs[view.withoutSinks ? "others" : "all"];
    const shift = view.logits ? -logs.all[1] : 0;
    [low, high] = [Math.min(low, least + shift), Math.max(high, most + shift)];
  }
  if (high === -Infinity) high = 0;
  if (!view.logits || !(low < high)) low = high - DECADES * Math.LN10;
  const worded = (value) => (value && value < 0.01 ? value.toExponential(0) : value.toFixed(2));
  if (!view.logits && !view.log) {
    const span = Math.exp(high);
    return { values: (row) => row.attention, offset: () => 0, span, label: (place) => worded(place * span) };
  }
  const at = (place) => low + place * (high - low);
  return {
    values: (row) => row.logs.values,
    offset: (row) => (view.logits ? -row.logs.all[1] : 0) - low,
    span: high - low,
    label: (place) => (view.logits ? at(place).toFixed(low > -100 ? 1 : 0) : worded(Math.exp(at(place)))),
  };
}

/** One level per pixel column and query. Where keys share a pixel, the strongest shows. */
function rasterize(rows, axis, area, scale, bySlot) {
  const { width } = area;
  const skipped = axis.resume - axis.lead;
  const columns = Array.from({ length: axis.last + 1 - skipped }, (_, i) => (i < axis.lead ? i : i + skipped));
  const starts = Int32Array.from(columns, (column) => Math.min(Math.round(axis.x(column) - area.left), width - 1));
  const ends = Int32Array.from(columns, (column, i) => Math.max(Math.round(axis.x(column) + axis.width(column) - area.left), starts[i] + 1));
  const levels = new Int16Array(width * rows.length).fill(-1);
  rows.forEach((row, line) => {
    if (!row) return;
    const [values, offset, gain, { origins }, { lead }] = [scale.values(row), scale.offset(row), 255 / scale.span, row, axis];
    for (let slot = 0; slot < values.length; slot++) {
      const i = bySlot ? slot : origins[slot] < lead ? origins[slot] : origins[slot] - skipped;
      const exact = (values[slot] + offset) * gain + 0.5;
      const level = exact > 255 ? 255 : exact > 0 ? exact | 0 : 0;
      for (let at = line * width + starts[i], end = line * width + ends[i]; at < end; at++) if (level > levels[at]) levels[at] = level;
    }
  });
  return levels;
}

/** Stripes under everything that lies before the diagonal; held keys are then painted over them. */
function drawEvicted(pen, palette, rows, axis, area, rowHeight) {
  const [first, last] = [rows.findIndex(Boolean), rows.findLastIndex(Boolean)];
  const [top, bottom] = [area.top + first * rowHeight, area.top + (last + 1) * rowHeight];
  pen.beginPath();
  pen.moveTo(area.left, top);
  pen.lineTo(axis.x(rows[first].index), top);
  pen.lineTo(axis.x(rows[last].index), bottom);
  pen.lineTo(area.left, bottom);
  pen.fillStyle = palette.stripes;
  pen.fill();
}

/** A hidden key's cell is filled. One without its value keeps its attention, beside a red line. */
function drawKnockouts(pen, palette, store, rows, axis, top, rowHeight, bySlot) {
  rows.forEach((row, line) => {
    for (const [kind, from, to] of row ? stretches(store, row, bySlot ? null : row.origins) : []) {
      const [x, y, wide] = [axis.x(from), Math.round(top + line * rowHeight), Math.max(1, axis.x(to) + axis.width(to) - axis.x(from))];
      const tall = Math.round(top + (line + 1) * rowHeight) - y;
      if (kind === "hidden") box(pen, palette.hidden, x, y, wide, tall);
      if (kind === "valueless") box(pen, palette.hidden, x, y, Math.min(2, wide), tall);
    }
  });
}

function drawKeyAxis(pen, palette, store, newest, axis, y, bySlot) {
  for (const [kind, from, to] of stretches(store, newest, bySlot ? null : newest.origins)) {
    box(pen, palette[kind], axis.x(from), y + 3, Math.max(1, axis.x(to) + axis.width(to) - axis.x(from)), 4);
  }
  const leading = Array.from({ length: axis.width(0) >= 10 ? axis.lead : 1 }, (_, i) => i);
  for (const column of [...leading, ...axis.ticks(13)]) {
    const origin = bySlot ? newest.origins[column] : column;
    if (!(origin <= newest.index) || !store.tokens.has(origin)) continue;
    const colour = origin < store.run.sinks ? palette.ink : palette.muted;
    writeUp(pen, tickLabel(store, origin, 40), axis.x(column) + axis.width(column) / 2, y + 11, colour);
  }
  for (const column of [0, ...axis.ticks(60)]) {
    write(pen, column, axis.x(column) + axis.width(column) / 2, y + 59, palette.ink, "center");
  }
  write(pen, bySlot ? "slot" : "stream index", MAP_MARGIN.left - 10, y + 59, palette.muted, "right");
}

function drawColourBar(pen, palette, scale, x, top, height) {
  box(pen, gradient(pen, palette.attention, top, height), x, top, 10, height);
  for (let i = 0; i <= 4; i++) write(pen, scale.label(i / 4), x + 14, top + height * (1 - i / 4), palette.muted);
}
