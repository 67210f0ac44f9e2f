// @ts-check
// Saves a panel as a PNG. The browser draws a copy of it, as an SVG image that holds HTML.

import { el, saveFile } from "./dom.js";

const PICTURE_SCALE = 2;
const PICTURE_STYLE =
  "* { scrollbar-width: none !important } .sx-save { display: none } .sx-paragraph { content-visibility: visible !important }";

function ourRules() {
  return [...document.styleSheets]
    .filter((sheet) => !sheet.href)
    .flatMap((sheet) => [...sheet.cssRules].map((rule) => rule.cssText))
    .filter((rule) => /\.sx-|\.js-plotly-plot/.test(rule))
    .join("\n");
}

/** A copy holds neither canvases' pixels nor inputs' values. @param {HTMLElement} panel */
function frozen(panel) {
  const copy = /** @type {HTMLElement} */ (panel.cloneNode(true));
  const copies = copy.querySelectorAll("canvas, option, input");
  for (const [i, part] of panel.querySelectorAll("canvas, option, input").entries()) {
    if (part instanceof HTMLOptionElement) copies[i].toggleAttribute("selected", part.selected);
    if (part instanceof HTMLInputElement) {
      copies[i].toggleAttribute("checked", part.checked);
      copies[i].setAttribute("value", part.value);
    }
    if (part instanceof HTMLCanvasElement) {
      const image = Object.assign(el("img.pixels"), { src: part.toDataURL() });
      copies[i].replaceWith(image);
    }
  }
  return copy;
}

/** @param {HTMLElement} panel @param {string} name */
export async function savePicture(panel, name) {
  const [width, height, copy] = [panel.offsetWidth, panel.offsetHeight, frozen(panel)];
  Object.assign(copy.style, { width: `${width}px`, height: `${height}px`, margin: "0" });
  const root = el(".root", el("style", `${ourRules()}\n${PICTURE_STYLE}`), copy);
  root.dataset.theme = /** @type {HTMLElement} */ (panel.closest(".sx-root")).dataset.theme;
  // XML has no way to write control characters, which a user's text may hold.
  const markup = new XMLSerializer().serializeToString(root).replace(/[^\P{Cc}\n\t]|[\uFFFE\uFFFF]/gu, "");
  const size = `width="${width}" height="${height}"`;
  const svg = `<svg xmlns="http://www.w3.org/2000/svg" ${size}><foreignObject ${size}>${markup}</foreignObject></svg>`;
  const image = Object.assign(new Image(), { src: `data:image/svg+xml,${encodeURIComponent(svg.toWellFormed())}` });
  await image.decode();
  const sheet = new OffscreenCanvas(PICTURE_SCALE * width, PICTURE_SCALE * height);
  sheet.getContext("2d")?.drawImage(image, 0, 0, sheet.width, sheet.height);
  saveFile(`${name.toLowerCase().replace(/\W+/g, "-")}.png`, await sheet.convertToBlob());
}
