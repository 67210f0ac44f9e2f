// @ts-check
// Makes the panels, and puts them and the rows of controls in their places.

/** @import { Page, Store } from "./types" */
import { budgetsPanel } from "./budgets.js";
import { cachePanel } from "./cache.js";
import { chartsPanel } from "./charts.js";
import { button, el, setText } from "./dom.js";
import { galleryPanel } from "./gallery.js";
import { headsPanel } from "./heads.js";
import { heldPanel } from "./held.js";
import { lookaheadPanel } from "./lookahead.js";
import { mapPanel } from "./map.js";
import { noticesPanel, waitingPanel } from "./notices.js";
import { savePicture } from "./picture.js";
import { positionsPanel } from "./positions.js";
import { reasonsPanel } from "./reasons.js";
import { retentionPanel } from "./retention.js";
import { roundingPanel } from "./rounding.js";
import { sinksPanel } from "./sinks.js";
import { studyPanel } from "./study.js";
import { textPanel } from "./text.js";
import { tilesPanel } from "./tiles.js";
import { timelinePanel } from "./timeline.js";

/** @typedef {{ element: HTMLElement & { heading?: HTMLElement } }} Panel */

/** @param {Page & { store: { beside: Store } }} page @param {HTMLElement[]} footer */
export function layOut(page, footer) {
  /** @type {(Panel & { store: Store })[]} */
  const panels = [];

  function add(/** @type {(page: any) => Panel} */ make, /** @type {Store} */ store = page.store) {
    const panel = { ...make({ ...page, store }), store };
    const { element } = panel;
    element.hidden = true;
    if (store !== page.store) element.classList.add("sx-second");
    if (element.heading) {
      const save = button("⤓", () => savePicture(element, element.heading?.textContent ?? ""), "Save as an image");
      element.append(Object.assign(save, { className: "sx-save", ariaLabel: save.title }));
    }
    panels.push(panel);
    return element;
  }

  // They are drawn in the order of making. Canvases come first: writing on one after markup has changed forces a restyle.
  const lane = [mapPanel, cachePanel, positionsPanel, reasonsPanel, retentionPanel];
  const [map, map2, cache, cache2, positions, positions2, ...rest] = lane.flatMap((x) => [
    add(x),
    add(x, page.store.beside),
  ]);
  const rounding = [add(roundingPanel), add(roundingPanel, page.store.beside)];
  const held = [add(heldPanel), add(heldPanel, page.store.beside)];
  const [heads, lookahead, gallery, sinks] = [headsPanel, lookaheadPanel, galleryPanel, sinksPanel].map((x) => add(x));
  const [text, text2, tiles, tiles2] = [textPanel, tilesPanel].flatMap((x) => [add(x), add(x, page.store.beside)]);
  const ofOnePolicy = panels.filter(({ element }) => element.heading);
  const [timeline, notices, waiting, study, budgets, charts] = [
    timelinePanel,
    noticesPanel,
    waitingPanel,
    studyPanel,
    budgetsPanel,
    chartsPanel,
  ].map((x) => add(x));

  // Side by side, each panel names its policy, since a narrow page has no columns to tell them by.
  const planned = [text, text2, cache, cache2, positions, positions2];
  const names = ofOnePolicy.map(({ element, store }) => {
    const name = el("span.policy-name");
    element.heading?.after(name);
    return () => {
      name.hidden = !page.store.beside.run;
      setText(name, ((planned.includes(element) && store.plan) || store.run)?.policy ?? "");
    };
  });
  const drawNames = () => names.map((draw) => draw());
  const naming = { needs: ["run", "plan"], always: true, draw: drawNames, store: page.store };

  const { row } = page;
  const header = el(".line.header", el("span.title", "Sink Explorer"), row("tabs"), row("source"));
  const bar = el("fieldset.bar", header, ...["name", "paste", "system", "say", "policy", "rival"].map(row), timeline);
  const upper = [text, text2, tiles, tiles2, lookahead, ...held, ...rounding, map, map2, heads, charts];
  const live = el(".live", ...upper, cache, cache2, positions, positions2, ...rest);
  const body = el(".body", waiting, live, gallery, sinks, study, budgets, el(".tools.footer", ...footer));
  return { element: el(".root.page", bar, notices, body), panels: [naming, ...panels], body, bar };
}
