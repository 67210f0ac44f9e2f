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
    if (count === undefined) return [];
    const first = firstHeadOf(place);
    const last = first + store.run.heads / store.run.groups - 1;
    return [
      ["keys held", whole(count)],
      ["used by", first < last ? `heads ${first} to ${last}` : `head ${first}`],
    ];
  }

  /** Returns the first query head that uses a key-value head. @param {number} place */
  function firstHeadOf(place) {
    const { groups, heads } = store.run;
    return ((place % groups) * heads) / groups;
  }

  /** @param {number} place */
  function pick(place) {
    send("head", Math.floor(place / store.run.groups), firstHeadOf(place));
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
    const unlikeCache = "The Cache tile and panel include it.";
    setText(element.hint, `${each}, and ${whole(total)} in all, before this token is added. ${unlikeCache}`);
    const beside = (store.other && heldKeys(store.other)) ?? [];
    const { layerNumbers, groups } = store.run;
    map.draw(palette, { layerNumbers, groups, keys }, Math.max(most, ...beside), groupLine(store));
  }
  return { element, needs: ["step", "restart"], applies: () => isUneven(store) || isUneven(store.other), draw };
}
