// Why this head kept what it kept: a prompt's scores, this step's scores, or how well heads copy.

import { changeOf } from "./changes.js";
import { card, el, exact, setText, swatch, tokensText, whole } from "./dom.js";
import { box, brokenAxis, outline, surface, write } from "./paint.js";
import { describeKey } from "./pointer.js";
import { currentRow, groupLine, slotOf } from "./store.js";

const KEY_LEGEND = ["kept for its score", "always stays", "evicted"];
const HEAD_LEGEND = ["sinks and a window", "keeps everything"];
const UNSCORED_OPACITY = 0.4; // of a bar whose height is no score
const LEAST_BAR = 2; // pixels, so that a score of 0 still shows whether its key stays

export function reasonsPanel({ store, point }) {
  const sheet = surface("Why tokens are kept", point, describe);
  const keys = ["window", "good", "evicted"].map((kind) => swatch(kind, kind));
  const element = card("reasons", "Why these tokens stay", el(".legend", ...keys), sheet.element);
  let axis = null;

  function describe(x) {
    const [column, row, { selection, run }] = [axis?.at(x) ?? null, currentRow(store), store];
    if (column === null) return null;
    if (run.fullHeads) {
      const { values, kind } = byHead(run);
      const lines = [["holds", HEAD_LEGEND[+(kind(column) === "good")]]];
      if (run.headScores) lines.push(["copying score", exact(values[column])]);
      const layer = Math.floor(column / run.groups);
      const group = Math.floor(((column % run.groups) * run.layerGroups[layer]) / run.groups);
      return { title: `Layer ${run.layerNumbers[layer]}, key-value head ${group}`, lines };
    }
    const scored = scoredRow();
    if (!selection) return column < scored?.origins.length ? describeKey(store, scored.origins[column], scored) : null;
    if (!row) return null;
    const found = describeKey(store, column, row);
    if (run.byVotes) found.lines.push(["raw vote", exact(selection.votes[column])]);
    found.lines.push([run.byVotes ? "pooled vote" : "score", exact(selection.pooled[column])]);
    if (run.repeatsPrompt && run.heads > run.groups) found.lines.push(["from this head", exact(selection.votes[column])]);
    if (selection.contest?.cutOff) found.lines.push(["cut-off", exact(selection.contest.cutOff)]);
    return found;
  }

  /** This step's row or, under a policy with a period, that of the last cut. */
  function scoredRow() {
    const { run, rows, step, cut } = store;
    if (!run.period) return currentRow(store);
    for (let index = step.index; rows.has(index); index--) if (rows.get(index).scores?.some(Number.isFinite)) return rows.get(index);
    return cut;
  }

  function byPrompt(selection, run) {
    const { pooled, votes, kept, window, contest } = selection;
    const kind = (i) => (!kept[i] ? "evicted" : i >= kept.length - window || pooled[i] === Infinity ? "good" : "window");
    const hint = [scoresInWords(selection, run), outcomeInWords(selection, run)].filter(Boolean).join(" ");
    return { values: pooled, dots: run.byVotes && votes, kind, hint, contest, name: "stream index", pointed: store.pointed ?? -1 };
  }

  function byStep(row, { protected: newest, scoreName, period }) {
    const loose = [...row.origins.keys()].filter((slot) => changeOf(store, row.origins[slot], -1) !== "pinned");
    const firstSafe = loose[Math.max(0, loose.length - newest)] ?? Infinity;
    const kind = (slot) => (!row.stays[slot] ? "evicted" : slot >= firstSafe || row.scores[slot] === Infinity ? "good" : "window");
    const when = period ? `The lowest went after token ${whole(row.index)}, and go every ${tokensText(period)}.` : "Once the cache is full, the lowest goes after every step.";
    const hint = `Each bar is a key's score: ${scoreName}. ${when}`;
    const pointed = store.pointed === null ? -1 : slotOf(row, store.pointed);
    return { values: row.scores, kind, hint, name: "slot", pointed, showsAll: true };
  }

  function byHead({ fullHeads, headScores, layers, groups }) {
    const full = new Set(fullHeads.map(([layer, group]) => layer * groups + group));
    const values = headScores?.flat() ?? Array.from({ length: layers * groups }, (_, i) => (full.has(i) ? 1 : 0.03));
    const hint = headScores
      ? "Each bar is a key-value head's attention to the token that it must copy from far back. The best keep everything."
      : "Each bar is a key-value head. Those that the policy lists keep everything.";
    const kind = (i) => (full.has(i) ? "good" : "window");
    return { values, kind, hint, name: "layer", pointed: groupLine(store), per: groups, showsAll: true, unscaled: !headScores };
  }

  function draw(palette) {
    const own = store.run.byHead?.flat()[groupLine(store)];
    const run = { ...store.run, ...own };
    const selection = store.selection && { ...store.selection, window: own?.protected ?? store.selection.window };
    if (run.period && !scoredRow()) {
      const { pen, width, height } = sheet.begin();
      axis = null;
      setText(element.hint, `Keys are scored only at a cut, every ${tokensText(run.period)} once the cache is full.`);
      const isToCome = store.step.index + 1 < (run.firstEviction ?? Infinity);
      return write(pen, isToCome ? "The first cut is still to come." : "The last cut's scores are not at hand.", width / 2, height / 2, palette.muted, "center");
    }
    const chart = run.fullHeads ? byHead(run) : selection ? byPrompt(selection, run) : byStep(scoredRow(), run);
    const { values, kind, dots, per, contest } = chart;
    setText(element.hint, chart.hint);
    keys.forEach((key, i) => {
      const words = (per ? HEAD_LEGEND : KEY_LEGEND)[i];
      key.hidden = !words;
      key.lastChild.textContent = words ?? "";
    });
    keys[1].firstChild.style.opacity = chart.showsAll ? 1 : UNSCORED_OPACITY;
    const { pen, width, height } = sheet.begin();
    const [left, base] = [84, height - 20];
    const wide = width - left - 48;
    axis = brokenAxis(left, wide, 0, 0, values.length - 1);
    const ranked = (i) => chart.showsAll || kind(i) !== "good";
    const scale = scoreScale(contest?.scores ?? [...values].filter((value, i) => ranked(i) && Number.isFinite(value)), Boolean(per));
    const y = (value) => base - (base - 8) * Math.max(0, Math.min(1, scale.place(value) || 0));
    for (const [value, words] of chart.unscaled ? [] : scale.ticks) {
      box(pen, palette.line, left, y(value), wide, 1);
      write(pen, words, left - 10, y(value), palette.muted, "right");
    }
    values.forEach((value, i) => {
      const peak = ranked(i) ? Math.min(y(value), base - LEAST_BAR) : 8;
      pen.globalAlpha = ranked(i) ? 1 : UNSCORED_OPACITY;
      box(pen, palette[kind(i)], axis.x(i), peak, Math.max(1, axis.narrow - 1), base - peak);
      if (dots && ranked(i)) box(pen, palette.ink, axis.x(i) + axis.narrow / 2 - 1.5, y(dots[i]) - 1, 2, 2);
    });
    pen.globalAlpha = 1;
    const [winners, losers] = per ? ["good", "window"] : ["window", "evicted"];
    const lowestWinner = values.reduce((least, value, i) => (kind(i) === winners ? Math.min(least, value) : least), Infinity);
    const hasLosers = !chart.unscaled && values.some((_, i) => kind(i) === losers);
    const cutOff = contest ? contest.cutOff : hasLosers && lowestWinner;
    if (Number.isFinite(cutOff)) {
      box(pen, palette.ink, left, y(cutOff), wide, 1);
      write(pen, "cut-off", left + wide + 6, y(cutOff), palette.ink);
    }
    const every = per ? per * Math.ceil(30 / (per * axis.narrow)) : 0;
    const ticks = per ? [...values.keys()].filter((i) => i % every === 0) : axis.ticks(60);
    for (const tick of ticks) write(pen, per ? run.layerNumbers[tick / per] : tick, axis.x(tick) + axis.narrow / 2, height - 8, palette.ink, "center");
    write(pen, chart.name, left - 10, height - 8, palette.muted, "right");
    if (axis.has(chart.pointed)) outline(pen, palette.ink, axis.x(chart.pointed) - 1, 1, axis.narrow + 1, base, 1);
  }

  function applies() {
    const { run, selection, step } = store;
    return run.fullHeads || run.period || (selection ? step.index + 1 >= selection.kept.length : currentRow(store)?.scores);
  }
  return { element, needs: ["step", "rows", "cut", "selection", "pointer"], applies, draw };
}

function scoresInWords({ pooled, window }, { byVotes, repeatsPrompt, scoreName, chat, knockouts }) {
  if (byVotes) return `The prompt's last ${tokensText(window)} (the observation window) vote. Bars are pooled votes, dots this head's raw ones.`;
  if (!repeatsPrompt) return `Each bar is the score of one of the prompt's keys: ${scoreName}.`;
  const hasOpening = pooled.includes(0) && (chat || !knockouts.length); // a hidden key scores 0 too
  const opening = hasOpening ? " The chat template's opening is not repeated, and scores 0." : "";
  return `The model was asked to repeat the prompt. Each bar is a key's score: ${scoreName}.${opening}`;
}

function outcomeInWords({ kept, contest }, { byVotes }) {
  if (!contest) return byVotes ? "" : "The lowest went when the prompt ended.";
  const own = kept.reduce((count, stays) => count + stays, 0);
  const range = `heads kept from ${whole(contest.fewest)} to ${whole(contest.most)}`;
  const rivals = contest.isEveryLayer ? "all layers and heads" : "all layers of this kind, sliding or full";
  return `One cut-off holds for ${rivals}. This head kept ${whole(own)} of ${whole(kept.length)} keys; ${range}.`;
}

/** Logarithmic for scores that span decades and are never negative, else linear. `place` is 0 to 1. */
function scoreScale(values, fromZero) {
  const most = values.reduce((a, b) => Math.max(a, b), -Infinity);
  const least = values.reduce((a, b) => Math.min(a, b), Infinity);
  const leastPositive = values.reduce((a, b) => (b > 0 ? Math.min(a, b) : a), Infinity);
  if (!fromZero && least >= 0 && most > 30 * leastPositive) {
    const top = Math.ceil(Math.log10(most));
    const floor = Math.max(top - 8, Math.floor(Math.log10(leastPositive) - 0.3));
    const ticks = [];
    for (let power = top; power >= floor; power -= Math.ceil((top - floor) / 5)) {
      ticks.push([10 ** power, Math.abs(power) < 4 ? +(10 ** power).toPrecision(1) : `1e${power}`]);
    }
    return { ticks, place: (value) => (Math.log10(value) - floor) / (top - floor) };
  }
  const range = most - (fromZero ? 0 : least) || 1;
  const low = fromZero ? 0 : least - range / 12; // so that the lowest still has a bar
  const unit = 10 ** Math.floor(Math.log10(range / 2));
  const stride = unit * (range / unit > 10 ? 5 : range / unit > 5 ? 2 : 1);
  const count = Math.floor(most / stride) - Math.ceil(low / stride) + 1;
  const marks = Array.from({ length: count || 0 }, (_, i) => (Math.ceil(low / stride) + i) * stride);
  return { ticks: marks.map((value) => [value, +value.toPrecision(7)]), place: (value) => (value - low) / (most - low) };
}
