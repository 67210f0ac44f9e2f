// @ts-check
// What a format does to the keys and the values of each layer.

/** @import { Page, Palette, Reading } from "./types" */
import { card, el, exact, percent, setText, swatch } from "./dom.js";
import { box, niceStep, outline, surface, write } from "./paint.js";

const ROUNDING_MARGIN = { left: 44, top: 8, bottom: 20 };

/** @param {Page} page */
export function roundingPanel({ store, point }) {
  const sheet = surface("Rounding error by layer", point, describe);
  const legend = el(".legend", swatch("keys", "keys"), swatch("values", "values"));
  const element = card("rounding", "Rounding error", legend, sheet.element);
  let cell = 1;

  /** @type {(x: number) => Reading | null} */
  function describe(x) {
    const [layer, { layers, layerNumbers }, errors] = [
      Math.floor((x - ROUNDING_MARGIN.left) / cell),
      store.run,
      store.step.rounding,
    ];
    if (!errors || layer < 0 || layer >= layers) return null;
    return {
      title: `Layer ${layerNumbers[layer]}`,
      lines: [
        ["keys", exact(errors[layer])],
        ["values", exact(errors[layers + layer])],
      ],
    };
  }

  /** @param {Palette} palette */
  function draw(palette) {
    const [{ layers, layerNumbers, format }, errors] = [store.run, store.step.rounding ?? new Float32Array()];
    setText(element.hint, `${format}. Each bar is the error's length over the vector's, on average so far.`);
    const { pen, width, height } = sheet.begin();
    const { left, top, bottom } = ROUNDING_MARGIN;
    const [most, base] = [Math.max(1e-3, ...errors), height - bottom];
    cell = Math.min(48, (width - left) / layers);
    for (const share of [0, 0.5, 1]) {
      box(pen, palette.line, left, base - share * (base - top), cell * layers, 1);
      write(pen, percent(share * most), left - 6, base - share * (base - top), palette.muted, "right");
    }
    const colour = element.matches(".sx-second") ? palette.good : palette.accent; // that of its column
    for (const [i, error] of errors.entries()) {
      const [isValue, tall] = [i >= layers, (error / most) * (base - top)];
      const x = left + cell * ((i % layers) + (isValue ? 0.5 : 0.12));
      pen.globalAlpha = isValue ? 0.25 : 1;
      box(pen, colour, x, base - tall, 0.38 * cell, tall);
      pen.globalAlpha = 1;
      if (isValue) outline(pen, colour, x + 0.5, base - tall + 0.5, 0.38 * cell - 1, Math.max(0, tall - 1), 1);
    }
    for (let layer = 0; layer < layers; layer += niceStep(24 / cell)) {
      write(pen, layerNumbers[layer], left + cell * (layer + 0.5), height - 8, palette.muted, "center");
    }
    write(pen, "layer", left - 6, height - 6, palette.muted, "right");
  }
  return { element, needs: ["step"], applies: () => store.step.rounding, draw };
}
