// Sink mass, loss and, where it grows or is cut now and then, the cache's size over time. plotly draws these.

import { card, el, setText, swatch } from "./dom.js";
import { windowName } from "./tiles.js";

export const PLOT_CONFIG = { displayModeBar: false };

export function chartsPanel({ store }) {
  const plot = el(".plot");
  const keys = [["sink", "sink mass"], ["run", "loss"], ["rival", ""], ["window", "window only"], ["dense", "dense"], ["bytes", "cache"]];
  const swatches = Object.fromEntries(keys.map(([kind, name]) => [kind, swatch(kind, name)]));
  const element = card("charts", "Over time", el(".legend", ...Object.values(swatches)), plot);
  new ResizeObserver(() => plot.data && plot.offsetWidth && store.plotly.Plots.resize(plot)).observe(plot);

  function draw(palette) {
    const { series, run, plotly, other } = store;
    setText(element.hint, `Thin: this head. Loss: mean of ${series.span} tokens.`);
    if (!plotly) return;
    const x = Array.from(series.x).filter((index) => index <= store.step.index);
    const curve = (name, values, yaxis, color, line = {}) => ({
      x, y: Array.from(values).slice(0, x.length), name, yaxis, mode: "lines",
      line: { color, width: 1.75, ...line }, hovertemplate: yaxis === "y" ? "%{y:.1%}" : "%{y:.3f}",
    });
    const { window, dense } = series.baselines;
    swatches.rival.hidden = !other;
    setText(swatches.run.lastChild, other ? `loss: ${run.policy}` : "loss");
    setText(swatches.rival.lastChild, other?.run.policy ?? "");
    swatches.window.hidden = !window;
    setText(swatches.window.lastChild, windowName(store.step));
    swatches.dense.hidden = !dense;
    swatches.bytes.hidden = !series.megabytes;
    const data = [
      curve("this head", series.headMass, "y", palette.sink, { width: 0.6 }),
      curve("all heads", series.mass, "y", palette.sink, { width: 2 }),
      window && curve("window only", window, "y2", palette.window),
      curve("this run", series.loss, "y2", palette.accent, { width: 2.5 }),
      other && curve("second policy", other.series.loss, "y2", palette.good, { width: 2 }),
      dense && curve("dense", dense, "y2", palette.evicted, { width: 1 }),
      series.megabytes && curve("cache", series.megabytes, "y3", palette.ink, { width: 1, dash: "dot" }),
    ].filter(Boolean);

    const axis = (text, domain, more) => ({
      title: { text, standoff: 4, font: { size: 11 } }, domain, gridcolor: palette.line, zeroline: false,
      fixedrange: true, rangemode: "tozero", nticks: 4, ...more,
    });
    // Its 0 is level with that of the loss, and would touch the last label of the x axis.
    const onTheRight = { overlaying: "y2", side: "right", showgrid: false, tickmode: "auto", nticks: 3, labelalias: { 0: "" } };
    const domains = [[0.62, 1], [0, 0.52]];
    const marks = [[run.firstEviction, "first eviction"], [run.trainedLength, "trained length"]]
      .filter(([at]) => at && at <= x.at(-1));
    const layout = {
      margin: { l: 50, r: series.megabytes ? 46 : 8, t: 16, b: 20 },
      font: { family: "Inter, system-ui, sans-serif", size: 11, color: palette.muted },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      hovermode: "x unified",
      hoverlabel: { bgcolor: palette.card, font: { color: palette.ink } },
      showlegend: false,
      xaxis: { anchor: "y2", showgrid: false, zeroline: false, fixedrange: true },
      yaxis: axis("mass", domains[0], { range: [0, 1.02], tickformat: ".0%", dtick: plot.offsetHeight < 130 ? 1 : 0.5 }),
      yaxis2: axis("loss", domains[1], { nticks: plot.offsetHeight < 130 ? 2 : 4 }),
      ...(series.megabytes && { yaxis3: axis("MB", domains[1], onTheRight) }),
      shapes: marks.map(([at]) => ({
        type: "line", x0: at, x1: at, y0: 0, y1: 1, yref: "paper", line: { color: palette.muted, width: 1, dash: "dot" },
      })),
      annotations: marks.map(([at, text]) => ({
        x: at, y: 1, yref: "paper", text, showarrow: false, yanchor: "bottom", yshift: -3, font: { size: 10 },
      })),
    };
    plotly.react(plot, data, layout, PLOT_CONFIG);
  }
  return { element, needs: ["series", "plotly"], late: true, draw };
}
