// Puts the panels together, and redraws those whose parts changed, once per animation frame.

import { cachePanel } from "./cache.js";
import { chartsPanel } from "./charts.js";
import { button, el } from "./dom.js";
import { tilesPanel } from "./tiles.js";
import { headsPanel } from "./heads.js";
import { lookaheadPanel } from "./lookahead.js";
import { mapPanel } from "./map.js";
import { noticesPanel } from "./notices.js";
import { readPalette } from "./paint.js";
import { createPointer } from "./pointer.js";
import { positionsPanel } from "./positions.js";
import { reasonsPanel } from "./reasons.js";
import { retentionPanel } from "./retention.js";
import { applyFrame, createStore } from "./store.js";
import { studyPanel } from "./study.js";
import { textPanel } from "./text.js";
import { timelinePanel } from "./timeline.js";

// In drawing order. Canvases come first: writing on one after markup has changed forces a restyle.
const PANELS = {
  map: mapPanel, heads: headsPanel, cache: cachePanel, positions: positionsPanel, reasons: reasonsPanel,
  retention: retentionPanel, lookahead: lookaheadPanel, text: textPanel, tiles: tilesPanel,
  timeline: timelinePanel, notices: noticesPanel, study: studyPanel, charts: chartsPanel,
};
const KEYS = { ArrowRight: ["step", 1], ArrowLeft: ["step", -1], " ": ["toggle"] };

/** `send(command, ...arguments)` reaches the session, or the offline player. */
export function createPage(send, footerItems) {
  const store = createStore();
  const changed = new Set();
  const pointer = createPointer(store, redraw);
  const page = { store, send, redraw, point: pointer.point };
  const panels = Object.fromEntries(Object.entries(PANELS).map(([name, make]) => [name, make(page)]));
  const group = (spec, ...names) => el(spec, ...names.map((name) => panels[name]?.element ?? name));
  const theme = button("Switch theme", () => setTheme(root().dataset.theme !== "dark"));
  const footer = el(".tools.footer", ...footerItems, el("span.hint", "← and → step, the space bar plays"), theme);
  const live = group(
    ".live", "timeline", "tiles", "text", "lookahead",
    group(".pair", "map", group(".stack", "heads", "charts")),
    group(".pair", "cache", "positions"),
    group(".pair", "reasons", "retention"),
    footer,
  );
  live.hidden = panels.study.element.hidden = true;
  const element = Object.assign(group(".page", "notices", "study", live, pointer.element), { store, tabIndex: -1 });
  const alone = document.body.matches("[data-voila], .sx-alone"); // rather than in a notebook
  const root = () => element.closest(".sx-root") ?? element;
  let [palette, waiting, unpainted, attached] = [null, false, null, false];

  function redraw(...parts) {
    parts.forEach((part) => changed.add(part));
    if (!waiting) requestAnimationFrame(paint);
    waiting = true;
  }

  function setTheme(dark) {
    root().dataset.theme = dark ? "dark" : "light";
    palette = readPalette(root());
    redraw("everything");
  }

  function paint() {
    waiting = false;
    if (!store.status) return;
    if (!attached) attach();
    const parts = new Set(changed);
    changed.clear();
    live.hidden = !store.run || store.status.tab !== "Live";
    live.classList.toggle("sx-stale", store.status.stale);
    live.classList.toggle("sx-planned", Boolean(store.plan));
    const pointed = store.pointed;
    pointer.update();
    if (store.pointed === pointed) parts.delete("pointer");
    else parts.add("pointer");
    for (const panel of Object.values(panels)) {
      const ready = panel.always || !live.hidden;
      if (panel.applies) panel.element.hidden = !(ready && panel.applies());
      if (!ready || panel.element.hidden) continue;
      if (!parts.has("everything") && !panel.needs.some((part) => parts.has(part))) continue;
      // Slow panels wait until this frame is on the screen.
      if (panel.late) setTimeout(() => store.run && panel.draw(palette));
      else panel.draw(palette);
    }
    if (unpainted) {
      send("painted", unpainted.number);
      element.dispatchEvent(new Event("sx-painted", { bubbles: true }));
    }
    unpainted = null;
  }

  function followHost() {
    const systemIsDark = alone && matchMedia("(prefers-color-scheme: dark)").matches;
    setTheme(document.body.dataset.jpThemeLight === "false" || systemIsDark);
  }

  /** The controls are ipywidgets outside this element, under a common root. */
  function attach() {
    attached = element.isConnected;
    followHost();
    (alone ? document : root()).addEventListener("keydown", onKey);
    root().dataset.lmSuppressShortcuts = "true";
  }

  function onKey(event) {
    const typing = event.target.closest("input, textarea, select, [contenteditable=true], .noUi-handle");
    const pressing = event.key === " " && event.target.closest("button");
    if (!KEYS[event.key] || typing || pressing || live.hidden || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    send(...KEYS[event.key]);
  }

  const hostTheme = new MutationObserver(followHost);
  hostTheme.observe(document.body, { attributeFilter: ["data-jp-theme-light"] });
  element.addEventListener("sx-resize", () => redraw("everything"));
  return {
    element,
    show(frame) {
      applyFrame(store, frame);
      unpainted = frame;
      redraw(...Object.keys(frame));
    },
    usePlotly(plotly) {
      store.plotly = plotly;
      redraw("plotly");
    },
    destroy() {
      hostTheme.disconnect();
      document.removeEventListener("keydown", onKey);
    },
  };
}
