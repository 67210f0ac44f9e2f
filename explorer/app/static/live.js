// The anywidget entry point: joins the page to the kernel.

import { button } from "./dom.js";
import { createPage } from "./page.js";
import { unpack } from "./wire.js";

const DOWNLOADS = [
  ["run", "Download run", "Up to this step, with the newest 100 MB of attention. Open file replays it."],
  ["html", "Download HTML", "One page that replays the last 512 steps, with no Python and no network"],
  ["csv", "Download CSV", "One row per token, up to this step"],
];

/** plotly.js comes from the kernel, once per tab, so nothing is fetched from the network. */
function evaluatePlotly(source) {
  const module = { exports: {} };
  new Function("module", "exports", "define", new TextDecoder().decode(source))(module, module.exports);
  return module.exports;
}

function saveFile({ name, data }) {
  const link = Object.assign(document.createElement("a"), { download: name, href: URL.createObjectURL(new Blob([data])) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function render({ model, el: host }) {
  const view = Math.random().toString(36).slice(2);
  const send = (command, ...values) => model.send({ view, do: command, with: values });
  const page = createPage(send, DOWNLOADS.map(([kind, name, about]) => button(name, () => send("fetch", kind), about)));

  let received = 0;

  function receive(message, buffers) {
    if (message.view !== view) return;
    const { frame, plotly, file } = unpack(message, buffers[0]);
    if (frame && frame.number !== 1 && frame.number !== received + 1) send("open"); // one was lost
    else if (frame) {
      received = frame.number;
      page.show(frame);
    }
    if (plotly) page.usePlotly((globalThis.sinkExplorerPlotly ??= evaluatePlotly(plotly)));
    if (file) saveFile(file);
  }
  function afterFirstPaint() {
    if (globalThis.sinkExplorerPlotly) page.usePlotly(globalThis.sinkExplorerPlotly);
    else send("fetch", "plotly");
  }
  page.element.addEventListener("sx-painted", afterFirstPaint, { once: true });
  model.on("msg:custom", receive);
  host.append(page.element);
  send("open");
  return () => {
    model.off("msg:custom", receive);
    page.destroy();
    if (model.comm_live !== false) send("close");
  };
}

export default { render };
