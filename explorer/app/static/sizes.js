// @ts-check
// A map of a number of keys for each key-value head, by layer.

/** @import { Palette, Point, Reading, Sizes } from "./types" */
import { box, niceStep, outline, surface, write } from "./paint.js";

const SIZES_MARGIN = { left: 66, top: 2, bottom: 20 };
const DIGIT_PIXELS = 7;

/**
 * A head's `place` is its layer's row times the number of groups, plus its group.
 * @param {string} label
 * @param {Point} point
 * @param {(place: number) => Reading["lines"]} readings
 * @param {(place: number) => void} pick
 */
export function sizesMap(label, point, readings, pick) {
  const { left, top, bottom } = SIZES_MARGIN;
  const sheet = surface(label, point, describe, press);
  /** @type {Sizes | null} */
  let shown = null;
  const cell = { width: 1, height: 1 };

  /** @type {(x: number, y: number) => number | null} */
  function placeAt(x, y) {
    const row = Math.floor((x - left) / cell.width);
    const group = Math.floor((y - top) / cell.height);
    if (!shown || row < 0 || row >= shown.layerNumbers.length || group < 0 || group >= shown.groups) return null;
    return row * shown.groups + group;
  }

  /** @type {(x: number, y: number) => Reading | null} */
  function describe(x, y) {
    const place = placeAt(x, y);
    return shown && place !== null ? { title: nameOfPlace(shown, place), lines: readings(place) } : null;
  }

  /** @type {(x: number, y: number) => void} */
  function press(x, y) {
    const place = placeAt(x, y);
    if (place !== null) pick(place);
  }

  /**
   * @param {Palette} palette
   * @param {Sizes} sizes
   * @param {number} most The number that gets the strongest colour.
   * @param {number} picked
   */
  function draw(palette, sizes, most, picked) {
    shown = sizes;
    const { layerNumbers, groups, keys } = sizes;
    const { pen, width, height } = sheet.begin();
    cell.width = (width - left - 2) / layerNumbers.length;
    cell.height = (height - top - bottom) / groups;
    const gap = Math.min(cell.width, cell.height) > 5 ? 1 : 0;
    const digits = String(most).length;
    const hasRoom = cell.height >= 12 && cell.width >= DIGIT_PIXELS * digits + 2;
    for (const [place, count] of keys.entries()) {
      const x = left + Math.floor(place / groups) * cell.width;
      const y = top + (place % groups) * cell.height;
      pen.globalAlpha = 0.06 + 0.94 * Math.min(1, count / most);
      box(pen, palette.window, x, y, cell.width - gap, cell.height - gap);
      pen.globalAlpha = 1;
      if (hasRoom) write(pen, count, x + cell.width / 2, y + cell.height / 2, palette.ink, "center");
      if (place === picked) outline(pen, palette.ink, x + 1, y + 1, cell.width - gap - 2, cell.height - gap - 2, 2);
    }
    for (let row = 0; row < layerNumbers.length; row += niceStep(24 / cell.width)) {
      write(pen, layerNumbers[row], left + (row + 0.5) * cell.width, height - 8, palette.muted, "center");
    }
    for (let group = 0; group < groups; group += niceStep(13 / cell.height)) {
      write(pen, group || "KV head 0", left - 6, top + (group + 0.5) * cell.height, palette.muted, "right");
    }
    write(pen, "layer", left - 6, height - 8, palette.muted, "right");
  }
  return { element: sheet.element, draw, clear: sheet.begin };
}

/** @type {(sizes: Sizes, place: number) => string} */
export const nameOfPlace = ({ layerNumbers, groups }, place) =>
  `Layer ${layerNumbers[Math.floor(place / groups)]}, key-value head ${place % groups}`;
