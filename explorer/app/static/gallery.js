// @ts-check
// A small map of every head. A click opens one.

/** @import { Gallery, Page, Palette } from "./types" */
import { card, el, percent, setText, tokensText, whole } from "./dom.js";
import { absence } from "./store.js";

/** @type {Record<string, (gallery: Gallery, i: number) => string>} */
const GALLERY_FIGURES = {
  "sink mass": ({ sinkMass }, i) => percent(sinkMass[i]),
  "how far back they look": ({ lookBack }, i) => lookBack[i].toFixed(lookBack[i] < 9.95 ? 1 : 0),
  "copying score": ({ copying }, i) => copying?.[i].toFixed(2) ?? "not measured",
};
/** @type {Record<string, string>} */
const GALLERY_HINTS = {
  "how far back they look": "the mean distance in tokens of their attention, leaving out that on the first tokens",
  "copying score": "their attention to the token that they must copy from far back, in a test of the dense model",
};

/** @param {Page} page */
export function galleryPanel({ store, send, row }) {
  const grid = el(".thumbnails");
  const element = card("gallery", "All heads", row("gallery"), grid);
  /** @type {ReturnType<typeof makeThumbnail>[]} */
  const thumbnails = [];

  function makeThumbnail() {
    const [canvas, name, figure] = [document.createElement("canvas"), el("span"), el("b")];
    const button = Object.assign(el("button.thumbnail", canvas, name, figure), { type: "button" });
    return { canvas, name, figure, button };
  }

  /** @param {Palette} palette */
  function draw(palette) {
    const { gallery, run } = store;
    grid.hidden = !gallery;
    if (!gallery) return setText(element.hint, absence(store));
    const { index, queries, columns, order, heads, levels } = gallery;
    setText(
      element.hint,
      `Queries ${whole(index + 1 - queries)} to ${whole(index)}, with the first ${tokensText(run.massTokens)} at the left. ` +
        `Under each: layer · head, and ${GALLERY_HINTS[order] ?? "sink mass"}. Click one to open it.`,
    );
    while (thumbnails.length < heads.length) thumbnails.push(makeThumbnail());
    if (grid.childElementCount !== heads.length) {
      grid.replaceChildren(...thumbnails.slice(0, heads.length).map(({ button }) => button));
    }
    for (const [i, number] of heads.entries()) {
      const { canvas, name, figure, button } = thumbnails[i];
      const [layer, head, size] = [Math.floor(number / run.heads), number % run.heads, queries * columns];
      const pixels = Uint32Array.from(
        levels.subarray(i * size, (i + 1) * size),
        (x) => x && palette.attention.pixels[x],
      );
      Object.assign(canvas, { width: columns, height: queries });
      canvas.getContext("2d")?.putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), columns), 0, 0);
      setText(name, `${run.layerNumbers[layer]} · ${head}`);
      setText(figure, (GALLERY_FIGURES[order] ?? GALLERY_FIGURES["sink mass"])(gallery, i));
      const figures = Object.entries(GALLERY_FIGURES).map(([words, of]) => `${words}: ${of(gallery, i)}`);
      button.title = button.ariaLabel = [`Layer ${run.layerNumbers[layer]}, head ${head}`, ...figures].join("\n");
      button.ariaCurrent = String(layer === store.layer && head === store.head);
      button.onclick = (/** @type {MouseEvent} */ { detail }) => {
        store.followsHead = !detail; // pressed with a key, whose focus would be lost with this tab
        send("head", layer, head);
        send("use", "tab", "Live");
      };
    }
  }
  return { element, tab: "All heads", needs: ["gallery", "restart"], draw };
}
