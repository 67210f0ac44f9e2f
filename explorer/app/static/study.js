// A study's form, finding, figure and table.

import { PLOT_CONFIG } from "./charts.js";
import { costView } from "./cost.js";
import { button, card, el, percent, setText, whole } from "./dom.js";
import { showProgress } from "./notices.js";

const NARROW_PIXELS = 640;

function skippedView(reasons) {
  return el("details.skipped", el("summary", `Left out: ${whole(reasons.length)}`), el("p", reasons.join("\n")));
}

export function studyPanel(page) {
  const { store, send, redraw, row } = page;
  const [bar, state, finding, extra, plot, table] = [el("progress"), el("span"), el(".finding"), el(), el(), el(".table")];
  const [caption, question, form] = [el("p.hint.caption"), el("p"), el("fieldset")];
  const result = el(".result", caption, finding, extra, plot, table);
  form.append(row("studies"), question, row("texts"), row("policies"), row("formats"), row("study"));
  const element = card("study", "", form, el(".state", bar, state), result);
  let drawn = [];
  new ResizeObserver(() => {
    if (plot.data && plot.offsetWidth) store.plotly.Plots.resize(plot);
    redraw("study");
  }).observe(element);

  function draw(palette) {
    const { studies, study, plotly } = store;
    const { name, running, share, outdated, hindrance } = studies;
    form.disabled = !store.connected;
    setText(element.heading, name);
    setText(question, studies.question);
    showProgress(bar, running && { share });
    const old = "This result is out of date: the model, the text or a setting has changed, or your code has run since. Press Run study.";
    const idle = hindrance || (!study ? "Press Run study to find out." : outdated ? old : "");
    setText(state, running ? `Running ${running}: ${percent(share)}` : idle);
    result.hidden = !study;
    result.classList.toggle("sx-outdated", outdated);
    const narrow = element.offsetWidth < NARROW_PIXELS;
    const now = [study, plotly, palette, narrow];
    if (!study || now.every((part, i) => part === drawn[i])) return;
    drawn = now;

    const copier = (flags) => button("Copy the flags", () => page.showCode(flags, "Flags"));
    const paragraph = (words) => el("p", words, Object.hasOwn(study.flags, words) ? copier(study.flags[words]) : null);
    finding.replaceChildren(...study.summary.split("\n").map(paragraph));
    setText(caption, study.caption);
    extra.replaceChildren();
    if (study.skipped.length) extra.append(skippedView(study.skipped));
    if (study.cost) extra.append(costView(study.cost, page));
    const line = (cells, tag) => el("tr", ...cells.map((cell) => el(tag, cell)));
    const opens = {
      Choose: ([label]) => send("candidate", label),
      "Knock-out map": (cells) => send("knockout", +cells[0], cells.length > 2 ? +cells[1] : null),
    }[name];
    const linked = (cells) => [opens ? button(cells[0], () => opens(cells)) : cells[0], ...cells.slice(1)];
    table.replaceChildren(...(study.rows ? [el("table", line(study.columns, "th"), ...study.rows.map((row) => line(linked(row), "td")))] : []));
    table.style.maxWidth = `${180 * study.columns?.length}px`;
    plot.hidden = !study.figure;
    if (!study.figure) return;
    const { data, layout } = structuredClone(narrow ? study.narrow : study.figure);
    layout.font.color = palette.muted;
    layout.hoverlabel = { bgcolor: palette.card, font: { color: palette.ink } };
    plotly?.newPlot(plot, data, layout, PLOT_CONFIG).then(() => {
      if (name === "Sweep") plot.on("plotly_click", ({ points }) => send("cell", ...points[0].customdata.slice(0, 2)));
      if (name === "Knock-out map") plot.on("plotly_click", ({ points: [{ x, y, data }] }) => send("knockout", +x, data.type === "bar" ? null : +y));
      if (name === "Choose") plot.on("plotly_click", ({ points }) => send("candidate", points[0].customdata[0]));
    });
  }
  const applies = () => store.status?.tab === "Studies";
  return { element, needs: ["studies", "study", "plotly", "connected"], always: true, applies, draw };
}
