// Canvas helpers. Colours come from style.css, so that both themes are described in one place.

import { makeReadable, pixelPlaces } from "./cursor.js";
import { el } from "./dom.js";

const COLOUR_NAMES = ["ink", "muted", "line", "card", "sink", "window", "evicted", "query", "accent", "good", "pinned", "hidden", "valueless"];
const FONT = "11px Inter, system-ui, sans-serif";

export function readPalette(element) {
  const style = getComputedStyle(element);
  const read = (name) => style.getPropertyValue(`--sx-${name}`).trim();
  if (!read("ink")) return null;
  const palette = Object.fromEntries(COLOUR_NAMES.map((name) => [name, read(name)]));
  const ramps = Object.fromEntries(["attention", "mass", "ratio"].map((name) => [name, ramp(read(`${name}-ramp`))]));
  return { ...palette, ...ramps, stripes: stripes(palette.evicted) };
}

/** 256 colours through evenly spaced hex stops, as CSS and as pixels. */
function ramp(text) {
  const stops = text.split(/\s+/).map((hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)));
  const colours = Array.from({ length: 256 }, (_, level) => {
    const place = (level / 255) * (stops.length - 1);
    const below = Math.min(Math.floor(place), stops.length - 2);
    return stops[below].map((from, i) => Math.round(from + (stops[below + 1][i] - from) * (place - below)));
  });
  const pixels = new Uint32Array(Uint8Array.from(colours.flatMap((rgb) => [...rgb, 255])).buffer);
  return { css: colours.map((rgb) => `rgb(${rgb})`), pixels };
}

export const shade = (colours, share) => colours.css[Math.round(255 * Math.max(0, Math.min(1, share)))];

export function gradient(pen, colours, top, height) {
  const fill = pen.createLinearGradient(0, top + height, 0, top);
  for (let i = 0; i <= 8; i++) fill.addColorStop(i / 8, shade(colours, i / 8));
  return fill;
}

/** A canvas that fills its box. `describe(x, y)` says what is under the pointer, for `point`; `press(x, y, how)` answers a click.
 * @param {(x: number, y: number, how: import("./types").Press) => void} [press] */
export function surface(label, point, describe, press = undefined) {
  const canvas = el("canvas");
  const pen = canvas.getContext("2d");
  canvas.setAttribute("role", describe ? "application" : "img");
  canvas.setAttribute("aria-label", label);
  const element = el(".surface", canvas);
  if (describe) makeReadable(canvas, point, pixelPlaces(canvas, describe, press));
  // Sizes come from an observer: asking for them in every frame would force a layout each time.
  let [width, height] = [0, 0];
  new ResizeObserver(([{ contentRect }]) => {
    ({ width, height } = contentRect);
    element.dispatchEvent(new Event("sx-resize", { bubbles: true }));
  }).observe(element);

  function begin() {
    const size = [width, height].map((length) => Math.max(1, Math.round(length * devicePixelRatio)));
    if (canvas.width !== size[0] || canvas.height !== size[1]) {
      [canvas.width, canvas.height] = size;
      // Only here, because setting a font makes the browser work out the page's styles.
      Object.assign(pen, { font: FONT, textBaseline: "middle", imageSmoothingEnabled: false });
      pen.scale(devicePixelRatio, devicePixelRatio);
    }
    pen.clearRect(0, 0, width, height);
    return { pen, width, height };
  }
  return { element, begin };
}

export function write(pen, text, x, y, colour, align = "left") {
  pen.fillStyle = colour;
  pen.textAlign = align;
  pen.fillText(text, x, y);
}

const ruler = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), { font: FONT });
const fittedTexts = new Map();

/** `text`, cut short if it is wider than `room` pixels. */
export function fitted(text, room) {
  const key = `${room} ${text}`;
  if (!fittedTexts.has(key)) {
    let [letters, shown] = [[...text], text];
    while (ruler.measureText(shown).width > room && letters.pop()) shown = `${letters.join("")}…`;
    if (fittedTexts.size > 5000) fittedTexts.clear();
    fittedTexts.set(key, shown);
  }
  return fittedTexts.get(key);
}

/** Text that reads upwards and ends at (x, y), or starts there if `align` is "left". */
export function writeUp(pen, text, x, y, colour, align = "right") {
  pen.save();
  pen.translate(x, y);
  pen.rotate(-Math.PI / 2);
  write(pen, text, 0, 0, colour, align);
  pen.restore();
}

export function box(pen, colour, x, y, width, height) {
  pen.fillStyle = colour;
  pen.fillRect(x, y, width, height);
}

export function outline(pen, colour, x, y, width, height, thickness = 1.5) {
  Object.assign(pen, { strokeStyle: colour, lineWidth: thickness });
  pen.strokeRect(x, y, width, height);
}

/** Stripes, so that evicted cells cannot be taken for cells near zero. */
function stripes(colour) {
  const tile = new OffscreenCanvas(6, 6).getContext("2d");
  tile.fillStyle = colour;
  tile.globalAlpha = 0.55;
  for (let i = 0; i < 6; i++) tile.fillRect(i, 5 - i, 1, 1);
  return tile.createPattern(tile.canvas, "repeat");
}

const scratch = new OffscreenCanvas(1, 1).getContext("2d");

/** Draw `levels` (0 to 255, or -1 for nothing) as a stretched image. */
export function drawLevels(pen, colours, levels, columns, x, y, width, height) {
  const image = new ImageData(columns, levels.length / columns);
  const pixels = new Uint32Array(image.data.buffer);
  for (let i = 0; i < levels.length; i++) if (levels[i] >= 0) pixels[i] = colours.pixels[levels[i]];
  const { canvas } = scratch;
  if (canvas.width !== columns || canvas.height !== image.height) [canvas.width, canvas.height] = [columns, image.height];
  scratch.putImageData(image, 0, 0);
  pen.drawImage(canvas, x, y, width, height);
}

/**
 * An axis of whole numbers on which the first `lead` stay wide however many follow. It jumps
 * from them to `resume`, and ends at `last`.
 */
export function brokenAxis(left, width, lead, resume, last, leadWidth = 12) {
  lead = Math.min(lead, last + 1);
  resume = Math.max(resume, lead);
  const gap = resume > lead ? 14 : 0;
  const rest = last + 1 - resume;
  const wide = Math.max((width - gap) / (lead + rest), Math.min(leadWidth, width / 4 / lead));
  const start = left + lead * wide + gap;
  const narrow = (left + width - start) / Math.max(rest, 1);
  return {
    lead, resume, last, gap, narrow,
    x: (number) => (number < lead ? left + number * wide : start + (number - resume) * narrow),
    width: (number) => (number < lead ? wide : narrow),
    has: (number) => number >= 0 && (number < lead || (number >= resume && number <= last)),
    at(x) {
      const number = x < start ? Math.floor((x - left) / wide) : resume + Math.floor((x - start) / narrow);
      return number < 0 || number > last || (x < start && number >= lead) ? null : number;
    },
    /** Round numbers at least `spacing` pixels apart. */
    ticks(spacing) {
      const every = niceStep(spacing / narrow);
      const ticks = [];
      for (let at = Math.ceil(resume / every) * every; at <= last; at += every) ticks.push(at);
      return ticks;
    },
  };
}

export function niceStep(least) {
  const power = 10 ** Math.floor(Math.log10(Math.max(least, 1)));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}
