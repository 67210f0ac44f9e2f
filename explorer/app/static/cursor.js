// @ts-check
// Reading a panel's values: under a mouse, at a tap, or with a cursor that the arrow keys move.

/** @import { Point, Press, Reading } from "./types" */

/** @type {Record<string, [number, number]>} */
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
/** @type {Record<string, number>} */
const SIDES = { Home: -1, End: 1 };

/**
 * @template Place
 * @typedef {object} Places
 * @property {(event: MouseEvent) => Place | null} at
 * @property {() => Place | null} first
 * @property {(place: Place, dx: number, dy: number) => Place} next
 * @property {(place: Place, side: number) => Place} end the furthest place to the left (-1) or the right (1)
 * @property {(place: Place) => Reading | null} describe
 * @property {(place: Place) => [number, number]} where
 * @property {(place: Place, press: Press) => void} [press]
 */

/** @template Place @param {HTMLElement} target @param {Point} point @param {Places<Place>} places */
export function makeReadable(target, point, places) {
  /** @type {Place | null} */
  let cursor = null;

  /** @param {Place | null} place @param {PointerEvent} [mouse] */
  function show(place, mouse) {
    cursor = place;
    if (place === null) return point(null);
    /** @type {() => [number, number]} */
    const where = () => (mouse ? [mouse.clientX, mouse.clientY] : places.where(place));
    point({ describe: () => places.describe(place), where, pinned: !mouse });
  }

  target.tabIndex = 0;
  target.onpointermove = (event) => event.pointerType === "touch" || show(places.at(event), event);
  target.onpointerleave = (event) => event.pointerType === "touch" || show(null);
  target.onmousedown = (event) => target.matches("canvas") && event.preventDefault();
  target.onpointerup = (event) => event.pointerType === "touch" && show(places.at(event));
  target.onclick = (event) => {
    const place = places.at(event);
    if (place !== null) places.press?.(place, { at: [event.clientX, event.clientY], isShifted: event.shiftKey });
  };
  target.onkeyup = ({ key }) => key === "Tab" && show(places.first());
  // The cursor stays, for when a menu gives the focus back.
  target.onblur = () => target.matches(":hover") || point(null);
  target.onkeydown = (event) => {
    const arrow = ARROWS[event.key];
    if (event.shiftKey || event.ctrlKey || event.metaKey || event.altKey) return;
    if (arrow) show(cursor === null ? places.first() : places.next(cursor, ...arrow));
    else if (event.key in SIDES) {
      const from = cursor ?? places.first();
      show(from === null ? null : places.end(from, SIDES[event.key]));
    } else if (event.key === "Enter" && cursor !== null)
      places.press?.(cursor, { at: places.where(cursor), isShifted: false });
    else return;
    event.preventDefault();
  };
}

/**
 * On a canvas a place is a pixel, and the next is the nearest one that reads differently.
 * @param {HTMLCanvasElement} canvas
 * @param {(x: number, y: number) => Reading | null} describe
 * @param {(x: number, y: number, press: Press) => void} [press]
 * @returns {Places<[number, number]>}
 */
export function pixelPlaces(canvas, describe, press) {
  return {
    at: ({ offsetX, offsetY }) => [offsetX, offsetY],
    first() {
      for (let y = canvas.clientHeight - 1; y >= 0; y -= 4) {
        for (let x = canvas.clientWidth - 1; x >= 0; x -= 2) if (describe(x, y)) return [x, y];
      }
      return null;
    },
    next(place, dx, dy) {
      const [here, width, height] = [JSON.stringify(describe(...place)), canvas.clientWidth, canvas.clientHeight];
      for (let [x, y] = place; x >= 0 && x < width && y >= 0 && y < height; x += dx / 2, y += dy / 2) {
        const found = describe(x, y);
        if (found && JSON.stringify(found) !== here) return [x, y];
      }
      return place;
    },
    end([from, y], side) {
      let x = side < 0 ? 0 : canvas.clientWidth - 1;
      while (side * (x - from) > 0 && !describe(x, y)) x -= side / 2;
      return [x, y];
    },
    describe: (place) => describe(...place),
    where([x, y]) {
      const { left, top } = canvas.getBoundingClientRect();
      return [left + x, top + y];
    },
    press: press && ((place, how) => press(...place, how)),
  };
}

/**
 * In a text a place is a token's stream index.
 * @param {HTMLElement} text
 * @param {(index: number) => Reading | null} describe
 * @param {(index: number, press: Press) => void} [press]
 * @returns {Places<number>}
 */
export function tokenPlaces(text, describe, press) {
  /** @param {EventTarget | null | undefined} span */
  const indexOf = (span) => (span instanceof HTMLElement && span.dataset.index ? +span.dataset.index : null);
  /** @param {number} index */
  const spanOf = (index) => text.querySelector(`[data-index="${index}"]`);
  /** @type {(index: number, by: number) => number} */
  function move(index, by) {
    const spans = [...text.querySelectorAll("[data-index]")].filter((each) => each.checkVisibility());
    const place = spans.findIndex((each) => indexOf(each) === index) + by;
    const span = spans[Math.max(0, Math.min(spans.length - 1, place))];
    span?.scrollIntoView({ block: "nearest" });
    return indexOf(span) ?? index;
  }
  return {
    at: ({ target }) => indexOf(target),
    first: () => indexOf(text.querySelector("[data-index].sx-is-query")),
    next: (index, dx, dy) => move(index, dx + 10 * dy),
    end: (index, side) => move(index, side * Infinity),
    describe,
    where(index) {
      const { left, width, bottom } = (spanOf(index) ?? text).getBoundingClientRect();
      return [left + width / 2, bottom];
    },
    press,
  };
}
