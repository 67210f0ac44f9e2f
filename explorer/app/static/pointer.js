// Links the panels: what the pointer is on is marked everywhere, and described in a tooltip.

import { el, exact, visible } from "./dom.js";
import { fitted } from "./paint.js";
import { kindOf, normsOf, slotOf } from "./store.js";

const labelOf = (store, index) => visible(store.tokens.get(index)?.label ?? `#${index}`);

/** A token's label for an axis, at most `room` pixels long. */
export const tickLabel = (store, index, room) => fitted(labelOf(store, index).trim(), room);

/** The exact values of the key `origin`, as the query of `row` saw it. */
export function describeKey(store, origin, row) {
  const lines = [["stream index", origin]];
  const slot = row ? slotOf(row, origin) : -1;
  if (row && row.index !== store.step.index) lines.push(["query", `${row.index} ${labelOf(store, row.index)}`]);
  const absent = origin > row?.index ? "not read yet" : "evicted";
  const kind = row && (slot < 0 ? absent : kindOf(store, origin, row));
  if (row) lines.push(["state", kind === "window" && !store.run.positions ? "kept" : kind === "valueless" ? "value removed" : kind]);
  if (slot >= 0) lines.push(["slot", slot], ["position id", row.positions[slot]]);
  if (slot >= 0 && row.attention) {
    const [key, value] = normsOf(store, row, slot);
    const logit = row.logAttention[slot] + row.normalizer;
    lines.push(["attention", exact(row.attention[slot])], ["logit", exact(logit)]);
    lines.push(["key norm", exact(key)], ["value norm", exact(value)]);
    if (row.scores) lines.push(["score", exact(row.scores[slot])]);
  }
  lines.push(["loss", exact(store.tokens.get(origin)?.loss)]);
  return { title: labelOf(store, origin), lines, origin };
}

export function createPointer(store, redraw, menu) {
  const [tooltip, mark] = [Object.assign(el(".tooltip"), { role: "tooltip" }), el(".cursor")];
  const element = Object.assign(el(".pointer", mark, tooltip), { hidden: true });
  let [probe, told] = [null, ""];

  /** The probe is asked again for every frame, because the run moves under a still pointer. */
  function point(at) {
    probe = at;
    redraw("pointer");
  }

  function update() {
    // A tap opens the menu too, and a finger cannot hover, so its values stand beside that.
    const beside = store.chosen && !store.extending && menu.getBoundingClientRect();
    const found = (store.run || store.study) && (!beside || probe?.pinned) && probe?.describe();
    store.pointed = found?.origin ?? null;
    element.hidden = !found;
    if (!found) return;
    mark.hidden = !probe.pinned;
    tooltip.ariaLive = probe.pinned && !store.status.playing ? "polite" : "off";
    if (told !== (told = JSON.stringify(found))) {
      const lines = found.lines.flatMap(([name, value]) => [el("dt", name), el("dd", String(value))]);
      tooltip.replaceChildren(el("b", found.title), el("dl", ...lines));
    }
    // JupyterLab's cells contain fixed elements, so the tooltip is placed within its parent.
    const [home, [x, y]] = [element.parentElement.getBoundingClientRect(), probe.where()];
    const [before, after] = beside ? [x - beside.left + 6, beside.right - x + 6] : [14, 14];
    const [left, top] = [x + after + 206 > home.right && x - before - 206 > home.left, y + 220 > Math.min(innerHeight, home.bottom)];
    const shift = left ? `calc(-100% - ${before}px)` : `min(${after}px, calc(${home.right - x}px - 100%))`;
    Object.assign(element.style, { left: `${x - home.left}px`, top: `${y - home.top}px` });
    tooltip.style.translate = `${shift} ${top ? "calc(-100% - 14px)" : "14px"}`;
  }
  return { element, point, update };
}
