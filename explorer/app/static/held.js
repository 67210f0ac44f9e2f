// @ts-check
// How many keys each head holds, under a policy that shares its budget unevenly and beside one.

/** @import { Page, Palette, Store } from "./types" */
import { card, setText, whole } from "./dom.js";
import { sizesMap } from "./sizes.js";
import { absence, groupLine } from "./store.js";

/** Returns null while the step's keys are not at hand. @param {Store} store */
function heldKeys({ run, step }) {
  const keys = step.heldKeys;
  return keys?.length === 1 ? new Int32Array(run.layers * run.groups).fill(keys[0]) : keys;
}

/** @param {Store | null | undefined} store */
const isUneven = (store) => store?.run.byHead || store?.run.oneBudget;

/** @param {Page} page */
export function heldPanel({ store, send, point }) {
  const map = sizesMap("Keys held by layer and head", point, readings, pick);
  const element = card("held", "Keys held by each head", map.element);

  /** @type {(place: number) => [string, string][]} */
  function readings(place) {
    const count = heldKeys(store)?.[place];
    return count === undefined ? [] : [["keys held", whole(count)]];
  }

  /** @param {number} place */
  function pick(place) {
    const { groups, heads } = store.run;
    send("head", Math.floor(place / groups), ((place % groups) * heads) / groups);
  }

  /** @param {Palette} palette */
  function draw(palette) {
    const keys = heldKeys(store);
    if (!keys) {
      setText(element.hint, absence(store));
      map.clear();
      return;
    }
    const total = keys.reduce((sum, count) => sum + count);
    const fewest = Math.min(...keys);
    const most = Math.max(...keys);
    const each = fewest < most ? `${whole(fewest)} to ${whole(most)} keys` : `${whole(most)} keys each`;
    setText(element.hint, `${each}, and ${whole(total)} in all, as this token arrives.`);
    const beside = (store.other && heldKeys(store.other)) ?? [];
    const { layerNumbers, groups } = store.run;
    map.draw(palette, { layerNumbers, groups, keys }, Math.max(most, ...beside), groupLine(store));
  }
  return { element, needs: ["step", "restart"], applies: () => isUneven(store) || isUneven(store.other), draw };
}
