// The exported page's entry point: a player that makes frames from the data in the file.

import { tokensText, whole } from "./dom.js";
import { createPage } from "./page.js";
import { unpack } from "./wire.js";

function readBlock(id) {
  const { content, buffer } = JSON.parse(document.getElementById(id).textContent);
  return unpack(content, Uint8Array.from(atob(buffer), (char) => char.charCodeAt(0)));
}

const common = readBlock("common");
const savedHeads = new Set([...document.querySelectorAll('[id^="head-"]')].map(({ id }) => id.slice(5)));
const [firstStep, lastStep] = [common.steps[0].index, common.steps.at(-1).index];
const player = { index: lastStep, speed: 20, timer: null, head: null, error: "", heard: 0 };

const commands = {
  seek(index) {
    player.index = Math.max(firstStep, Math.min(lastStep, index));
    if (player.index === lastStep) setPlaying(false);
    showStep();
  },
  step(by) {
    setPlaying(false);
    commands.seek(player.index + by);
  },
  reset: () => commands.step(-Infinity),
  play(playing) {
    if (playing && player.index === lastStep) player.index = firstStep;
    setPlaying(playing);
    showStep();
  },
  speed(speed) {
    player.speed = speed;
    setPlaying(Boolean(player.timer));
    showStep();
  },
  head(layer, head) {
    const saved = savedHeads.has(`${layer}-${head}`);
    player.error = saved ? "" : `Layer ${run.layerNumbers[layer]}, head ${head} is not in this file. Dotted heads are.`;
    if (saved) player.head = readBlock(`head-${layer}-${head}`);
    showStep({ ...player.head, tokens: common.tokens });
  },
  dismiss() {
    player.error = "";
    showStep();
  },
};

function setPlaying(playing) {
  clearInterval(player.timer);
  player.timer = playing ? setInterval(() => commands.seek(player.index + 1), 1000 / player.speed) : null;
}

function showStep(more = {}) {
  const { index, speed, error, timer, heard } = player;
  const status = { tab: "Live", first: firstStep, length: lastStep + 1, speed, error, heads: savedHeads, playing: Boolean(timer), note: contents };
  const chart = !timer || index % speed === 0 ? { series: player.head.series } : {};
  offlinePage.show({ status, heard, goal: index, step: common.steps[index - firstStep], ...chart, ...more });
}

function contentsInWords() {
  const steps = firstStep ? `steps ${whole(firstStep)} to ${whole(lastStep)}` : "every step";
  const sentences = [`This file replays ${steps} of a run of ${tokensText(lastStep + 1)}.`];
  const earlier = common.tokens.index.length - common.steps.length;
  if (earlier) sentences.push(`It also holds the text of ${whole(earlier)} earlier tokens: the first few, and those still cached.`);
  const heads = run.layers * run.heads;
  if (savedHeads.size < heads) sentences.push(`It has attention maps for ${savedHeads.size} of ${heads} heads.`);
  sentences.push("It has no model, so settings cannot be changed.");
  return sentences.join(" ");
}

const { run } = common;
const contents = contentsInWords();
const offlinePage = createPage((name, values, number = player.heard) => {
  player.heard = number;
  commands[name]?.(...values);
}, [], {});
const label = (id, value) => ({ kind: "label", id, label: id, value, look: "", help: "", disabled: false });
offlinePage.element.classList.add("sx-exported");
document.body.append(offlinePage.element);
offlinePage.show({ run: { ...run, live: false, recomputes: false }, controls: { source: [label("Model", run.model), label("Policy", run.policy)] } });
offlinePage.usePlotly(globalThis.Plotly);
commands.head(...common.head);
