// Links the panels: what the pointer is on is marked everywhere, and described in a tooltip.

import { el, exact, visible } from "./dom.js";
import { kindOf, normsOf, slotOf } from "./store.js";

const labelOf = (store, index) => visible(store.tokens.get(index)?.label ?? `#${index}`);

/** A token's label for an axis, at most `room` characters long. */
export function tickLabel(store, index, room) {
  const label = [...labelOf(store, index).trim()];
  return label.length > room ? `${label.slice(0, room - 1).join("")}…` : label.join("");
}

/** The exact values of the key `origin`, as the query of `row` saw it. */
export function describeKey(store, origin, row) {
  const lines = [["stream index", origin]];
  const slot = row ? slotOf(row, origin) : -1;
  if (row && row.index !== store.step.index) lines.push(["query", `${row.index} ${labelOf(store, row.index)}`]);
  const kind = row && (slot < 0 ? "evicted" : kindOf(store, origin, row));
  if (row) lines.push(["state", kind === "window" && !store.run.positions ? "kept" : kind]);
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

export function createPointer(store, redraw) {
  const element = el(".tooltip");
  element.setAttribute("role", "tooltip");
  element.hidden = true;
  let probe = null;

  /** `describe` is asked again for every frame, because the run moves under a still pointer. */
  function point(describe, x, y) {
    probe = describe && { describe, x, y };
    redraw("pointer");
  }

  function update() {
    const found = (store.run || store.study) && probe?.describe();
    store.pointed = found?.origin ?? null;
    element.hidden = !found;
    if (!found) return;
    const lines = found.lines.flatMap(([name, value]) => [el("dt", name), el("dd", String(value))]);
    element.replaceChildren(el("b", found.title), el("dl", ...lines));
    // JupyterLab's cells contain fixed elements, so the tooltip is placed within its parent.
    const home = element.parentElement.getBoundingClientRect();
    const [left, top] = [probe.x + 220 > home.right, probe.y + 220 > innerHeight];
    element.style.left = `${probe.x - home.left + (left ? -14 : 14)}px`;
    element.style.top = `${probe.y - home.top + (top ? -14 : 14)}px`;
    element.style.translate = `${left ? -100 : 0}% ${top ? -100 : 0}%`;
  }
  return { element, point, update };
}
