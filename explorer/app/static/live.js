// The anywidget entry point: joins the page to the kernel.

import { saveFile } from "./dom.js";
import { createLink } from "./link.js";
import { createPage } from "./page.js";
import { recall, remember } from "./storage.js";

const DOWNLOADS = [
  ["run", "Download run", "Up to this step, with up to 100 MB of attention. Open file replays it."],
  ["html", "Download HTML", "One page that replays the last 512 steps, with no Python and no network"],
  ["csv", "Download CSV", "One row per token, up to this step. On Studies, the study's table."],
];

/** plotly.js comes from the kernel, once per tab, so nothing is fetched from the network. */
function evaluatePlotly(source) {
  const module = { exports: {} };
  new Function("module", "exports", "define", new TextDecoder().decode(source))(module, module.exports);
  return module.exports;
}

async function render({ model, el: host }) {
  const channel = await model.widget_manager.get_model(model.get("channel_id"));
  const launch = model.get("launch");
  const viewName = `view ${launch || model.get("channel_id")}`;
  const view = recall("sessionStorage", viewName) ?? {};
  const page = createPage((...message) => link.post(...message), DOWNLOADS, view);
  const link = createLink(channel, { isSeen: page.isSeen, setConnected: page.setConnected, receive });
  let received = 0;

  function receive({ frame, plotly, files, python }) {
    if (frame && frame.number !== 1 && frame.number !== received + 1) link.post("open"); // one was lost
    else if (frame) {
      received = frame.number;
      page.show(frame);
    }
    if (plotly) page.usePlotly((globalThis.sinkExplorerPlotly ??= evaluatePlotly(plotly)));
    if (python) page.showCode(python);
    for (const [name, data] of files ?? []) saveFile(name, new Blob([data]));
  }
  function afterFirstPaint() {
    if (globalThis.sinkExplorerPlotly) page.usePlotly(globalThis.sinkExplorerPlotly);
    else link.post("fetch", ["plotly"]);
  }
  function keepSettings() {
    const { settings, ownTexts, goal, layer, head, run } = page.element.store;
    remember("sessionStorage", viewName, view);
    if (settings) remember("sessionStorage", launch, { settings, texts: ownTexts, ...(run && { step: goal, head: [layer, head] }) });
  }
  page.element.addEventListener("sx-painted", afterFirstPaint, { once: true });
  addEventListener("pagehide", keepSettings);
  host.append(page.element);
  link.post("open", [launch ? recall("sessionStorage", launch) : null]);
  return () => {
    removeEventListener("pagehide", keepSettings);
    page.destroy();
    link.close();
  };
}

export default { render };
