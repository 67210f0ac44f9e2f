// The playhead, the speed of play, and what the model is busy with.

import { el, picker, setText, whole } from "./dom.js";
import { showProgress } from "./notices.js";

const SPEEDS = [2, 6, 20, 60];

export function timelinePanel({ store, send }) {
  const range = Object.assign(el("input.range"), { type: "range" });
  range.setAttribute("aria-label", "Timeline");
  let held = false;
  range.onpointerdown = () => (held = true);
  range.onpointerup = range.onpointercancel = () => (held = false);
  range.oninput = () => send("seek", range.valueAsNumber);
  const speed = picker("Speed", SPEEDS.map((rate) => [rate, `${rate} tokens/s`]), (rate) => send("speed", +rate));
  const [place, doing, bar] = [el("span.place"), el("span"), el("progress")];
  const machine = el("span.machine", bar, doing);

  function draw() {
    const { status, step, run } = store;
    Object.assign(range, { min: status.first ?? 0, max: status.length - 1 });
    if (!held) range.value = step.index;
    const share = (step.index - range.min) / Math.max(1, range.max - range.min);
    range.style.setProperty("--done", `${(100 * share).toFixed(1)}%`);
    setText(place, `token ${whole(step.index)} of ${whole(status.length - 1)}`);
    if (+speed.select.value !== status.speed) speed.select.value = status.speed;
    setText(doing, status.activity ? `${status.activity.text}…` : run.machine);
    machine.title = `${run.model}${run.selfCheck && `: ${run.selfCheck}`}`;
    showProgress(bar, status.activity);
  }
  return { element: el(".timeline", range, place, speed, machine), needs: ["status", "step", "run"], draw };
}
