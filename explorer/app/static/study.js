// A study's finding, figure and table.

import { PLOT_CONFIG } from "./charts.js";
import { costView } from "./cost.js";
import { button, card, el, percent, setText } from "./dom.js";
import { showProgress } from "./notices.js";

export function studyPanel(page) {
  const { store, send } = page;
  const [bar, state, finding, extra, plot, table] = [el("progress"), el("span"), el("p.finding"), el(), el(), el(".table")];
  const caption = el("span.hint");
  const result = el("", finding, extra, plot, table, el(".tools", button("Download CSV", () => send("fetch", "study")), caption));
  const element = card("study", "", el(".state", bar, state), result);
  let drawn = [];
  new ResizeObserver(() => plot.data && plot.offsetWidth && store.plotly.Plots.resize(plot)).observe(plot);

  function draw(palette) {
    const { status, study, plotly } = store;
    setText(element.heading, status.tab);
    setText(element.hint, status.question);
    const running = status.studyShare !== null;
    showProgress(bar, running && { share: status.studyShare });
    setText(state, running ? `Running: ${percent(status.studyShare)}` : study ? "" : "Press Run study to find out.");
    result.hidden = !study;
    const now = [study, plotly, palette];
    if (!study || now.every((part, i) => part === drawn[i])) return;
    drawn = now;

    setText(finding, study.summary);
    setText(caption, study.caption);
    extra.replaceChildren(...(study.cost ? [costView(study.cost, page)] : []));
    const line = (cells, tag) => el("tr", ...cells.map((cell) => el(tag, cell)));
    table.replaceChildren(...(study.rows ? [el("table", line(study.columns, "th"), ...study.rows.map((row) => line(row, "td")))] : []));
    const { data, layout } = structuredClone(study.figure);
    layout.font.color = palette.muted;
    layout.hoverlabel = { bgcolor: palette.card, font: { color: palette.ink } };
    plotly?.newPlot(plot, data, layout, PLOT_CONFIG).then(() => {
      if (status.tab === "Sweep") plot.on("plotly_click", ({ points }) => send("cell", ...points[0].customdata.slice(0, 2)));
    });
  }
  return { element, needs: ["status", "study", "plotly"], always: true, applies: () => store.status.tab !== "Live", draw };
}
