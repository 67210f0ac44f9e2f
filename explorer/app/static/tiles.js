// The headline numbers of the current step.

import { bytes, el, percent, setText, short, whole } from "./dom.js";

const BASELINE_NAMES = { window: "window only", dense: "dense" };

export function tilesPanel({ store }) {
  const tiles = Object.fromEntries(
    ["mass", "perplexity", "cache", "rate"].map((name) => [name, [el("span"), el("b"), el("small")]]),
  );
  const fill = (name, ...texts) => texts.forEach((text, i) => setText(tiles[name][i], text));

  function draw() {
    const { step, run } = store;
    const mass = step.sinkMass.reduce((sum, share) => sum + share, 0) / step.sinkMass.length;
    const learned = step.learnedMass === null ? "" : `; learned sink ${percent(step.learnedMass)}`;
    const where = run.sinks ? "the sinks" : `the first ${run.massTokens} tokens`;
    fill("mass", "Sink mass", percent(mass), `of all attention is on ${where}${learned}`);
    const others = Object.entries(BASELINE_NAMES)
      .filter(([name]) => name in step.baselines)
      .map(([name, words]) => `${words} ${short(step.baselines[name])}`);
    const since = step.scoredFrom > 1 ? "since the first eviction" : "so far";
    fill("perplexity", `Perplexity ${since}`, short(step.perplexity), others.join(" · ") || "lower is better");
    const growth = run.grows ? ", growing" : "";
    const state = run.stateBytes ? ` + ${bytes(run.stateBytes)} state` : "";
    const title = step.ragged ? "Cache; tokens are the fullest head's" : "Cache";
    fill("cache", title, `${whole(step.cacheTokens)} tokens`, bytes(step.cacheBytes) + state + growth);
    fill("rate", "Model speed", `${short(step.rate)} tokens/s`, step.generated ? "writing" : "reading in chunks");
  }
  const cards = Object.entries(tiles).map(([name, parts]) => el(`.card.tile.tile-${name}`, ...parts));
  return { element: el(".tiles", ...cards), needs: ["step", "run"], draw };
}
