// @ts-check
// What a run's pins and knock-outs do to a key, in the chosen head.

/** @import { Spans, Store } from "./types" */

/** @type {(spans: Spans | null, number: number) => boolean} */
const isAmong = (spans, number) => !spans || spans.some(([first, end]) => first <= number && number < end);

/** @type {(store: Store, origin: number, query: number) => "hidden" | "valueless" | "pinned" | null} */
export function changeOf({ run, layer, head }, origin, query) {
  let found = isAmong(run.pins, origin) ? /** @type {"pinned" | "valueless"} */ ("pinned") : null;
  for (const { tokens, layers, heads, start, stop, part } of run.knockouts) {
    const isOn = origin < query && start <= query && (stop === null || query < stop);
    if (!(isOn && isAmong(tokens, origin) && isAmong(layers, run.layerNumbers[layer]) && isAmong(heads, head)))
      continue;
    if (part === "key") return "hidden";
    found = "valueless";
  }
  return found;
}
