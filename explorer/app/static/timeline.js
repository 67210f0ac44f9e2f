// The playhead, the speed of play, and what the model is busy with.

import { button, el, picker, setText, whole } from "./dom.js";
import { showProgress } from "./notices.js";

const SPEEDS = [2, 6, 20, 60];

export function timelinePanel({ store, send, outbox }) {
  const range = Object.assign(el("input.range"), { type: "range", ariaLabel: "Timeline" });
  let held = false;
  range.onpointerdown = () => (held = true);
  range.onpointerup = range.onpointercancel = () => (held = false);
  range.oninput = () => outbox.sendLatest("seek", "seek", range.valueAsNumber);
  const play = button("Play", () => send("play", !store.status.playing), "Space bar");
  play.classList.add("sx-primary");
  const transport = el(
    ".transport",
    play,
    button("Reset", () => send("reset"), "Go to the first token"),
    button("Back", () => send("step", -1), "Left arrow"),
    button("Step", () => send("step", 1), "Right arrow"),
  );
  const speed = picker("Speed", SPEEDS.map((rate) => [rate, `${rate} tokens/s`]), (rate) => send("speed", +rate));
  const [place, doing, bar] = [el("span.place"), el("span"), el("progress")];
  const machine = el("span.machine", bar, doing);

  function draw() {
    const { status, step, run, goal } = store;
    Object.assign(range, { min: status.first ?? 0, max: status.length - 1 });
    if (!held && !outbox.awaits("seek")) range.value = goal;
    const share = (step.index - range.min) / Math.max(1, range.max - range.min);
    range.style.setProperty("--done", `${(100 * share).toFixed(1)}%`);
    setText(play, status.playing ? "Pause" : "Play");
    setText(place, `token ${whole(step.index)} (0 to ${whole(status.length - 1)})`);
    if (+speed.select.value !== status.speed) speed.select.value = status.speed;
    setText(doing, status.activity ? `${status.activity.text}…` : run.machine);
    machine.title = `${run.model}${run.selfCheck && `: ${run.selfCheck}`}`;
    showProgress(bar, status.activity);
  }
  const element = el(".timeline", transport, range, place, speed, machine);
  const applies = () => store.run && store.status.tab !== "Studies";
  return { element, needs: ["status", "step", "run", "goal", "heard"], always: true, applies, draw };
}
