// Stream index → position id: a line from where each cached token stood to where the model sees it.

import { card, setText, whole } from "./dom.js";
import { box, surface, write } from "./paint.js";
import { describeKey } from "./pointer.js";
import { currentCache, kindOf, slotOf, stretches } from "./store.js";

const POSITION_HINTS = {
  shifted: "The window slides up to the sinks, so ids never outgrow the cache.",
  unanchored: "The window slides to the start, so ids never outgrow the cache.",
  learned: "This model cannot shift ids, so the window piles up on the last one.",
  original: "Ids stay stream indices. That scores like shifted ids until the trained length is passed.",
  stale: "The common bug: keys keep the id they arrived with, so the window piles up on one.",
};

function schemeOf({ plan, run }) {
  const [scheme, sinks] = plan ? [plan.scheme, plan.sinks] : [run.positions, run.sinks];
  if (scheme === "stale" && run.learnedPositions) return "learned";
  return scheme === "shifted" && !sinks ? "unanchored" : scheme;
}

export function positionsPanel({ store, point }) {
  const sheet = surface("Stream index to position id", point, describe);
  const element = card("positions", "Stream index → position id", sheet.element);
  let geometry = null;

  function describe(x, y) {
    const cache = currentCache(store);
    if (!cache || !geometry) return null;
    const share = Math.max(0, Math.min(1, (y - geometry.top) / (geometry.bottom - geometry.top)));
    const distance = (slot) => Math.abs(geometry.x(cache.origins[slot] * (1 - share) + cache.positions[slot] * share) - x);
    const slot = cache.origins.reduce((best, _, other) => (distance(other) < distance(best) ? other : best), 0);
    return distance(slot) < 8 ? describeKey(store, cache.origins[slot], cache) : null;
  }

  function draw(palette) {
    const cache = currentCache(store);
    const { pen, width, height } = sheet.begin();
    setText(element.hint, POSITION_HINTS[schemeOf(store)] ?? "Each line joins a token's place in the text to its id.");
    if (!cache) return;
    const [left, right, top, bottom] = [8, width - 8, 24, height - 24];
    const x = (number) => left + ((right - left) * number) / Math.max(cache.index, 23);
    geometry = { x, top, bottom };
    const count = cache.origins.length;
    const unit = Math.max(1.5, x(1) - x(0));
    box(pen, palette.stripes, left, top - 8, x(cache.index) - left, 8);
    box(pen, palette.line, left, bottom, right - left, 8);

    function link(slot, colour, thickness) {
      const [from, to] = [x(cache.origins[slot]), x(cache.positions[slot])];
      Object.assign(pen, { strokeStyle: colour, lineWidth: thickness });
      pen.beginPath();
      pen.moveTo(from, top);
      pen.bezierCurveTo(from, (top + bottom) / 2, to, (top + bottom) / 2, to, bottom);
      pen.stroke();
    }
    for (const [places, y] of [[cache.origins, top - 8], [cache.positions, bottom]]) {
      for (const [kind, from, to] of stretches(store, cache, places).reverse()) {
        box(pen, palette[kind], x(from) - unit / 2, y, x(to) - x(from) + unit, 8);
      }
    }
    const every = Math.ceil(count / 24);
    for (let slot = count - 1; slot >= 0; slot--) {
      const kind = kindOf(store, cache.origins[slot], cache);
      if (kind !== "window" || (count - 1 - slot) % every === 0) link(slot, palette[kind], kind === "window" ? 0.8 : 1.5);
    }
    const pointed = store.pointed === null ? -1 : slotOf(cache, store.pointed);
    if (pointed >= 0) link(pointed, palette.ink, 2.5);

    const number = (value, y) => write(pen, whole(value), x(value), y, palette.ink, x(value) > right - 20 ? "right" : "center");
    for (const [value, y] of [[cache.index, top - 17], [cache.positions[count - 1], bottom + 18]]) {
      number(value, y);
      if (x(value) > left + 30) number(0, y);
    }
    const last = x(cache.positions[count - 1]);
    write(pen, "stream index", width / 2, top - 17, palette.muted, "center");
    write(pen, "position id", last > width / 2 ? last / 2 : (last + width) / 2, bottom + 18, palette.muted, "center");
  }
  return { element, needs: ["step", "rows", "plan", "pointer"], draw };
}
