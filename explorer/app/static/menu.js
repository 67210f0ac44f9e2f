// @ts-check
// What a click on a token offers, and the Python for what is on show.

/** @import { Offer, Send, Store } from "./types" */
import { button, checkbox, el, setText, visible, whole } from "./dom.js";

/** @type {(element: HTMLElement, x: number, y: number) => void} */
function popUp(element, x, y) {
  if (!element.matches(":popover-open")) element.showPopover();
  const { width, height } = element.getBoundingClientRect();
  element.style.left = `${Math.max(8, Math.min(x - 16, innerWidth - width - 8))}px`;
  element.style.top = `${Math.max(8, y + height + 20 < innerHeight ? y + 12 : y - height - 24)}px`;
  setTimeout(() => element.querySelector("button")?.focus()); // after the click, which gives it to the page
}

/** @param {Store} main @param {Send} send @param {(...parts: string[]) => void} redraw */
export function createMenu(main, send, redraw) {
  const element = Object.assign(el(".menu"), { popover: "auto", role: "dialog", ariaLabel: "What if" });
  let [anchor, looksBack] = [/** @type {number | null} */ (null), false];

  /** @param {[number, number] | null} span */
  function choose(span) {
    Object.assign(main, { chosen: span, extending: Boolean(span) && !element.matches(":popover-open") });
    redraw("pointer", "chosen");
  }
  element.ontoggle = () => element.matches(":popover-open") || main.extending || choose(null);
  element.onkeydown = (/** @type {KeyboardEvent} */ event) => {
    const items = [...element.querySelectorAll("button, input")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const next = step && items.at((items.indexOf(/** @type {Element} */ (event.target)) + step) % items.length);
    if (next instanceof HTMLElement) next.focus();
    if (step) event.preventDefault();
    event.stopPropagation(); // the page's own keys would move the playhead
  };

  /** @type {Offer} */
  function offer(store, origin, { at, isShifted, isColoured }, from) {
    if (origin === undefined || !store.run.live) return;
    anchor = from ?? ((isShifted || main.extending) && anchor !== null ? anchor : origin);
    const [first, last] = [Math.min(anchor, origin), Math.max(anchor, origin)];
    const layer = store.run.layerNumbers[store.layer];
    /** @type {(words: string, act: () => void) => HTMLElement} */
    const item = (words, act) =>
      button(words, () => {
        element.hidePopover();
        act();
      });
    /** @type {(kind: string, words: string) => HTMLElement} */
    const change = (kind, words) =>
      item(words, () => send("change", kind, first, last, looksBack ? 0 : store.step.index, store !== main));
    const label = visible(store.tokens.get(origin)?.label ?? "");
    const title =
      first < last ? `Tokens ${whole(first)} to ${whole(last)}` : `“${label.trim()}”, token ${whole(origin)}`;
    element.replaceChildren(
      el("b", title),
      change("hide", looksBack ? "Hide from the start" : "Hide from here on"),
      change("layer", `Hide in layer ${layer}`),
      change("head", `Hide in layer ${layer}, head ${store.head}`),
      change("value", first < last ? "Remove their values" : "Remove its value"),
      checkbox("In the earlier steps too", looksBack, (/** @type {boolean} */ on) => {
        looksBack = on;
        setText(element.children[1], on ? "Hide from the start" : "Hide from here on");
      }),
      el("hr"),
      change("pin", "Pin: never evict"),
      el("hr"),
      ...(isColoured && first === last ? [item("Go to its prediction", () => send("seek", origin - 1))] : []),
      item("Choose a span…", () => choose([first, last])),
      item("Copy as Python", () => send("fetch", "python")),
    );
    popUp(element, ...at);
    choose([first, last]);
  }
  return { element, offer, cancel: () => choose(null) };
}

/** The code stays on show, since a browser may refuse to put it on the clipboard. */
export function createCodeBox() {
  const [code, state] = [el("pre"), Object.assign(el("p.hint"), { role: "status" })];
  async function copy() {
    try {
      await navigator.clipboard.writeText(code.textContent);
      setText(state, "Copied.");
    } catch {
      getSelection()?.selectAllChildren(code);
      setText(state, "The browser keeps its clipboard closed. The code is selected: copy it yourself.");
    }
  }
  const tools = el(
    ".tools",
    button("Copy", copy),
    button("Close", () => element.hidePopover()),
    state,
  );
  const element = Object.assign(el(".code", code, tools), { popover: "auto", role: "dialog" });
  /** @param {string} text */
  function show(text, name = "Python") {
    element.ariaLabel = name;
    setText(code, text);
    if (!element.matches(":popover-open")) element.showPopover();
    tools.querySelector("button")?.focus();
    copy();
  }
  return { element, show };
}
