// Redraws the panels whose parts changed, once per animation frame and only while the page is seen.

import { button, el } from "./dom.js";
import { createControls } from "./controls.js";
import { listenToKeys } from "./keys.js";
import { layOut } from "./layout.js";
import { createCodeBox, createMenu } from "./menu.js";
import { createOutbox } from "./outbox.js";
import { readPalette } from "./paint.js";
import { createPointer } from "./pointer.js";
import { recall, remember } from "./storage.js";
import { applyFrame, createStore } from "./store.js";

/** `post(command, arguments, number, buffers)` reaches the session, or the offline player. `view` holds the panels' own settings. */
export function createPage(post, downloads, view) {
  const alone = document.body.matches("[data-voila], .sx-alone"); // rather than in a notebook
  const store = Object.assign(createStore(), { beside: createStore(), connected: true, alone });
  const changed = new Set();
  const outbox = createOutbox(post, () => redraw("asked"));
  const send = (...command) => store.connected && outbox.send(...command);
  const controls = createControls(store, outbox);
  const [menu, codeBox] = [createMenu(store, send, redraw), createCodeBox()];
  const pointer = createPointer(store, redraw, menu.element);
  const footer = [
    ...downloads.map(([kind, name, about]) => button(name, () => send("fetch", kind), about)),
    el("span.hint.when-paired", "a file for each policy"),
    el("span.hint.keys", "← and → step, the space bar plays"),
    button("Switch theme", switchTheme),
  ];
  const { element, panels, body, bar } = layOut({ store, outbox, send, redraw, point: pointer.point, offer: menu.offer, showCode: codeBox.show, row: controls.row, view }, footer);
  panels.push({ needs: ["controls", "heard"], always: true, draw: controls.draw, store });
  element.append(pointer.element, menu.element, codeBox.element);
  Object.assign(element, { store, tabIndex: -1 }).classList.toggle("sx-whole-window", alone);
  let [palette, waiting, unpainted, inView] = [null, false, null, false];
  let [theme, tab] = [recall("localStorage", "theme"), null];

  function redraw(...parts) {
    parts.forEach((part) => changed.add(part));
    if (!waiting) requestAnimationFrame(paint);
    store.painted = false;
    waiting = true;
  }

  const isPlayable = () => store.run && store.status.tab !== "Studies";

  function switchTheme() {
    theme = element.dataset.theme === "dark" ? "light" : "dark";
    remember("localStorage", "theme", theme);
    applyTheme();
  }

  function applyTheme() {
    const hostIsDark = document.body.dataset.jpThemeLight === "false" || (alone && matchMedia("(prefers-color-scheme: dark)").matches);
    element.dataset.theme = theme ?? (hostIsDark ? "dark" : "light");
    if (alone) document.body.dataset.sxTheme = element.dataset.theme;
    palette = null;
    redraw("everything");
  }

  function paint() {
    waiting = false;
    // A notebook's cell has no styles to read until it is scrolled to.
    if (!inView || !(palette ??= readPalette(element))) return;
    const parts = new Set(changed);
    changed.clear();
    const { status, run, beside, connected } = store;
    const asking = outbox.awaits("use");
    const looks = {
      stale: status?.stale || asking, lost: !connected, paired: run && beside.run, chat: run?.chat,
      planned: !asking && store.plan && (!beside.run || beside.plan), "many-heads": run?.heads > 16, playable: isPlayable(),
    };
    for (const [name, on] of Object.entries(looks)) element.classList.toggle(`sx-${name}`, Boolean(on));
    bar.disabled = !connected;
    const pointed = store.pointed;
    pointer.update();
    if (store.pointed === pointed) parts.delete("pointer");
    else parts.add("pointer");
    Object.assign(beside, { status, pointed: store.pointed, other: store });
    const pairUp = () => (store.other = beside.run ? beside : null);
    pairUp();
    for (const panel of panels) {
      const ready = panel.always || Boolean(panel.store.run && status.tab === (panel.tab ?? "Live"));
      const hidden = !ready || Boolean(panel.applies && !panel.applies());
      const appears = panel.element && panel.element.hidden !== hidden;
      if (appears) panel.element.hidden = hidden;
      if (hidden || !(appears || parts.has("everything") || panel.needs.some((part) => parts.has(part)))) continue;
      // Slow panels wait until this frame is on the screen.
      if (!panel.late) panel.draw(palette);
      else setTimeout(() => {
        pairUp(); // another frame may have come meanwhile
        if (store.run && palette) panel.draw(palette);
      });
    }
    if (tab !== (tab = status?.tab)) {
      body.scrollTop = 0;
      if (store.followsHead) element.querySelector('.sx-map select[aria-label="Head"]').focus({ preventScroll: true });
      store.followsHead = false;
    }
    if (unpainted) element.dispatchEvent(new Event("sx-painted", { bubbles: true }));
    unpainted = null;
    store.painted = !outbox.awaits();
  }

  const ifPlayable = (act) => () => isPlayable() && act();
  const stopListening = listenToKeys(element, alone, {
    ArrowRight: ifPlayable(() => send("step", 1)),
    ArrowLeft: ifPlayable(() => send("step", -1)),
    " ": ifPlayable(() => send("play", !store.status.playing)),
    Escape: () => (pointer.point(null), menu.cancel(), codeBox.element.togglePopover(false)),
  });
  const hostTheme = new MutationObserver(() => ((theme = null), remember("localStorage", "theme", null), applyTheme()));
  if (!alone) hostTheme.observe(document.body, { attributeFilter: ["data-jp-theme-light"] });
  const sight = new IntersectionObserver((changes) => {
    inView = changes.at(-1).isIntersecting;
    redraw("everything");
  });
  sight.observe(element);
  applyTheme();
  element.addEventListener("sx-resize", () => redraw("everything"));
  element.addEventListener("pointerdown", ({ pointerType }) => pointerType === "touch" && pointer.point(null));
  body.addEventListener("scroll", () => redraw("pointer"), true);
  return {
    element,
    isSeen: () => inView && !document.hidden,
    setConnected(connected) {
      if (connected !== store.connected) redraw("connected");
      store.connected = connected;
    },
    show(frame) {
      applyFrame(store, frame);
      applyFrame(store.beside, frame.beside ?? {});
      if ("heard" in frame) outbox.heard(frame.heard);
      unpainted = frame;
      const parts = [...Object.keys(frame), ...Object.keys(frame.beside ?? {})];
      if ("heard" in frame || !outbox.awaits()) return redraw(...parts);
      // It is older than the user's command, and painting it would only hold up the answer.
      parts.forEach((part) => changed.add(part));
    },
    showCode: codeBox.show,
    usePlotly(plotly) {
      store.plotly = plotly;
      redraw("plotly");
    },
    destroy() {
      hostTheme.disconnect();
      sight.disconnect();
      stopListening();
    },
  };
}
