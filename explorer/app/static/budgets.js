// @ts-check
// The study of budgets by head: each head's share of a mean budget, and one head's curve of harm.

/** @import { Budgets, Page, Palette } from "./types" */
import { PLOT_CONFIG } from "./charts.js";
import { card, el, setText, whole } from "./dom.js";
import { nameOfPlace, sizesMap } from "./sizes.js";

const GROUP_PIXELS = 36;

/** @param {Page} page */
export function budgetsPanel({ store, point, redraw, row }) {
  const map = sizesMap("Budgets by layer and head", point, readings, pick);
  const curveName = el("h4");
  /** @type {HTMLElement & { data?: object[] }} */
  const plot = el(".plot");
  const form = el("fieldset", row("budgets"));
  const element = card("budgets", "What each head gets", form, map.element, curveName, plot);
  new ResizeObserver(() => plot.data && plot.offsetWidth && store.plotly?.Plots.resize(plot)).observe(plot);
  let picked = -1;

  /** @type {(place: number) => [string, string][]} */
  function readings(place) {
    return store.budgets ? [["budget in keys", whole(store.budgets.keys[place])]] : [];
  }

  /** @param {number} place */
  function pick(place) {
    picked = place;
    redraw("budgets");
  }

  /** @param {Palette} palette */
  function draw(palette) {
    const { budgets, studies, connected } = store;
    if (!budgets) return;
    const { keys, sizes, groups, prediction } = budgets;
    if (!(picked in keys)) picked = keys.indexOf(Math.max(...keys));
    form.toggleAttribute("disabled", !connected);
    element.classList.toggle("sx-outdated", Boolean(studies?.outdated));
    setText(element.hint, `${prediction} Click a head for its curve.`);
    map.element.style.flex = `0 0 ${22 + Math.min(GROUP_PIXELS * groups, 400)}px`;
    map.draw(palette, budgets, sizes[sizes.length - 1], picked);
    setText(
      curveName,
      `${nameOfPlace(budgets, picked)}: its harm against its size, until there is none. Grey: all heads' mean.`,
    );
    store.plotly?.react(plot, ...harmChart(budgets, picked, palette), PLOT_CONFIG);
  }
  const applies = () => store.status?.tab === "Studies" && store.budgets;
  return { element, needs: ["budgets", "studies", "plotly", "connected"], always: true, applies, draw };
}

/** @type {(budgets: Budgets, place: number, palette: Palette) => [data: object[], layout: object]} */
function harmChart({ sizes, harm, meanHarm, keys }, place, palette) {
  /** @type {(name: string, values: Float32Array, color: string) => object} */
  const curve = (name, values, color) => ({
    name,
    x: [...sizes],
    y: Array.from(values, (value) => value || null), // 0 has no place on this axis
    mode: "lines+markers",
    line: { color },
    hovertemplate: "%{x} keys: %{y:.2r}",
  });
  const own = harm.slice(place * sizes.length, (place + 1) * sizes.length);
  const axis = { type: "log", gridcolor: palette.line, fixedrange: true, automargin: true };
  const budget = keys[place];
  const layout = {
    margin: { l: 50, r: 8, t: 18, b: 36 },
    font: { family: "Inter, system-ui, sans-serif", size: 11, color: palette.muted },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    hoverlabel: { bgcolor: palette.card, font: { color: palette.ink } },
    showlegend: false,
    xaxis: { ...axis, title: { text: "keys that the head holds" }, tickvals: [...sizes] },
    yaxis: { ...axis, title: { text: "predicted divergence (nats)" }, dtick: 1, exponentformat: "power" },
    shapes: [
      {
        type: "line",
        x0: budget,
        x1: budget,
        y0: 0,
        y1: 1,
        yref: "paper",
        line: { color: palette.ink, width: 1, dash: "dot" },
      },
    ],
    annotations: [
      { x: Math.log10(budget), y: 1, yref: "paper", yanchor: "bottom", text: `it gets ${budget}`, showarrow: false },
    ],
  };
  return [[curve("mean", meanHarm, palette.evicted), curve("this head", own, palette.window)], layout];
}
