// What the browser knows of the run. Frames change it, and panels only draw it.

import { changeOf } from "./changes.js";

const WHOLE_PARTS = [
  "status", "goal", "controls", "settings", "ownTexts", "studies", "study", "budgets", "gallery", "sinks",
  "run", "step", "plan", "series", "selection", "retention", "cut",
];

export function createStore() {
  return { tokens: new Map(), norms: new Map(), rows: new Map(), layer: 0, head: 0, pointed: null };
}

export function applyFrame(store, frame) {
  if (frame.restart) {
    [store.layer, store.head] = frame.restart;
    for (const known of [store.tokens, store.norms, store.rows]) known.clear();
  }
  for (const name of WHOLE_PARTS) if (name in frame) store[name] = frame[name];
  const { tokens, norms, rows } = frame;
  tokens?.drop?.forEach((index) => (store.tokens.delete(index), store.norms.delete(index)));
  tokens?.index.forEach((index, i) => {
    const [text, label, loss] = [tokens.text[i], tokens.label[i], tokens.loss[i]];
    store.tokens.set(index, { text, label, loss, generated: tokens.generated[i] > 0, speaker: tokens.speaker?.[i] });
  });
  norms?.index.forEach((index, i) => store.norms.set(index, [norms.key[i], norms.value[i]]));
  rows?.drop.forEach((index) => store.rows.delete(index));
  rows?.add.forEach((row) => store.rows.set(row.index, { ...row, attention: row.logAttention.map(Math.exp) }));
}

/** The current step's keys in the chosen head, unless its attention is no longer kept. */
export const currentRow = (store) => store.rows.get(store.step.index);

/** The cache to draw: while a slider's run is being computed, the one that it will have. */
export const currentCache = (store) => store.plan ?? currentRow(store);

/** Why a step's attention is not at hand. */
export function absence({ run }) {
  if (run.recomputes) return "Recomputing…";
  return run.live ? "Older steps cannot be recomputed; see the note above." : "The attention of older steps was not saved.";
}

/** The chosen head's place among the key-value heads of all layers. */
export const groupLine = ({ layer, head, run }) => layer * run.groups + Math.floor((head * run.groups) / run.heads);

export function kindOf(store, origin, cache) {
  if (origin === cache.index) return "query";
  return changeOf(store, origin, cache.index) ?? (origin < (cache.sinks ?? store.run.sinks) ? "sink" : "window");
}

/** Stretches of neighbouring `places` of one kind, as [kind, first, last], to draw in one stroke. */
export function stretches(store, cache, places) {
  const found = [];
  cache.origins.forEach((origin, slot) => {
    const [kind, place, open] = [kindOf(store, origin, cache), places ? places[slot] : slot, found.at(-1)];
    if (open?.[0] === kind && place - open[2] <= 1) open[2] = place;
    else found.push([kind, place, place]);
  });
  return found;
}

/** The slot that holds a stream index, or -1. */
export function slotOf(cache, origin) {
  let [low, high] = [0, cache.origins.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (cache.origins[middle] < origin) low = middle + 1;
    else high = middle;
  }
  return cache.origins[low] === origin ? low : -1;
}

export function normsOf(store, row, slot) {
  if (row.keyNorms) return [row.keyNorms[slot], row.valueNorms[slot]];
  return store.norms.get(row.origins[slot]) ?? [NaN, NaN];
}
