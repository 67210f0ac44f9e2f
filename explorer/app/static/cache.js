// What the cache holds at this step: a column for each slot.

import { card, setText } from "./dom.js";
import { box, brokenAxis, outline, surface, write, writeUp } from "./paint.js";
import { describeKey, tickLabel } from "./pointer.js";
import { absence, currentCache, normsOf, slotOf, stretches } from "./store.js";

export function cachePanel({ store, point, offer }) {
  const sheet = surface("Cache contents", point, describe, (x, _, how) => offer(store, describe(x)?.origin, how));
  const element = card("cache", "Cache", sheet.element);
  const left = 88;
  let axis = null;

  function describe(x) {
    const [cache, slot] = [currentCache(store), axis?.at(x) ?? null];
    return cache && slot !== null && slot < cache.origins.length ? describeKey(store, cache.origins[slot], cache) : null;
  }

  function draw(palette) {
    const cache = currentCache(store);
    const { pen, width, height } = sheet.begin();
    setText(element.hint, "One column per slot, oldest first. The last is the query itself.");
    if (!cache) return write(pen, absence(store), width / 2, height / 2, palette.muted, "center");
    const count = cache.origins.length;
    const lead = Math.min(cache.sinks ?? store.run.sinks, 16);
    axis = brokenAxis(left, width - left - 48, lead, 0, Math.max(count - 1, 23), 24);
    const middle = (slot) => axis.x(slot) + axis.width(slot) / 2;
    const label = (text, y) => write(pen, text, left - 10, y, palette.muted, "right");
    // Where columns are narrow only some are labelled: counted from the newest, which always is.
    const spaced = (room) => {
      const slots = [];
      for (let slot = count - 1; slot >= 0; slot--) {
        const clear = slot < lead || middle(slot) - axis.x(lead) >= room / 2 || !lead;
        const apart = !slots.length || middle(slots.at(-1)) - middle(slot) >= (slot < lead ? Math.min(room, 14) : room);
        if (clear && apart) slots.push(slot);
      }
      return slots;
    };

    label("token", 26);
    for (const slot of spaced(12)) {
      writeUp(pen, tickLabel(store, cache.origins[slot], 48), middle(slot), 50, palette.ink, "left");
    }
    for (const [kind, from, to] of stretches(store, cache)) {
      box(pen, palette[kind], axis.x(from), 55, Math.max(1, axis.x(to) + axis.width(to) - axis.x(from) - 1), 6);
    }
    const numbered = spaced(14 + 7 * String(cache.index).length);
    const numbers = [["slot", (slot) => slot], ["stream index", (s) => cache.origins[s]], ["position id", (s) => cache.positions[s]]];
    numbers.forEach(([name, number], line) => {
      label(name, 72 + 16 * line);
      for (const slot of numbered) write(pen, number(slot), middle(slot), 72 + 16 * line, line ? palette.ink : palette.muted, "center");
    });

    const bars = [["attention, log", (slot) => cache.attention[slot]], ["key norm", (s) => normsOf(store, cache, s)[0]], ["value norm", (s) => normsOf(store, cache, s)[1]]];
    const band = (height - 116) / bars.length;
    bars.forEach(([name, value], line) => {
      const base = Math.round(116 + band * (line + 1) - 2);
      label(name, base - band / 2 + 4);
      box(pen, palette.line, left, base, width - left - 48, 1);
      if (!cache.attention) return;
      const values = Array.from(cache.origins, (_, slot) => value(slot) || 0);
      const most = values.reduce((a, b) => Math.max(a, b), 1e-9);
      for (const [kind, from, to] of stretches(store, cache)) {
        pen.fillStyle = palette[kind];
        for (let slot = from; slot <= to; slot++) {
          const share = values[slot] / most;
          const tall = Math.round((band - 8) * (line ? share : Math.max(0, 1 + Math.log10(share) / 4)));
          const x = Math.round(axis.x(slot));
          pen.fillRect(x, base - tall, Math.max(1, Math.round(axis.x(slot + 1)) - x - (axis.width(slot) > 3)), tall);
        }
      }
      write(pen, most.toPrecision(most < 100 ? 2 : 4), width - 40, base - band + 12, palette.muted);
    });
    const pointed = store.pointed === null ? -1 : slotOf(cache, store.pointed);
    if (pointed >= 0) outline(pen, palette.ink, axis.x(pointed) - 1, 1, axis.width(pointed) + 1, height - 2, 1);
  }
  return { element, needs: ["step", "rows", "plan", "pointer"], draw };
}
