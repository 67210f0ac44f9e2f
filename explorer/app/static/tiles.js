// The headline numbers of the current step.

import { bytes, el, percent, setText, short, tokensText } from "./dom.js";

/** The window baseline holds as many tokens as the policy's size, which may be far from its bytes. */
export function windowName({ windowBytes, cacheBytes, computing }) {
  if (computing.includes("window")) return "window only";
  if (windowBytes === null) return "window only (size unknown)";
  return Math.abs(windowBytes - cacheBytes) > 0.01 * cacheBytes ? `window only (${bytes(windowBytes)})` : "window only";
}

export function tilesPanel({ store }) {
  const tiles = Object.fromEntries(
    ["mass", "perplexity", "cache", "rate"].map((name) => [name, [el("span"), el("b"), el("small")]]),
  );
  const fill = (name, ...texts) => texts.forEach((text, i) => setText(tiles[name][i], text));
  const policy = el("h3.lane-name");

  function baseline([name, words]) {
    const { baselines, computing, perplexity } = store.step;
    if (computing.includes(name)) return `${words} ${store.run.live ? "computing" : "not in this file"}`;
    return perplexity !== null && baselines[name] ? `${words} ${short(baselines[name])}` : null;
  }

  function draw() {
    const { step, run, other } = store;
    setText(policy, run.policy);
    const mass = step.sinkMass.reduce((sum, share) => sum + share, 0) / step.sinkMass.length;
    const learned = step.learnedMass === null ? "" : `; learned sink ${percent(step.learnedMass)}`;
    const where = run.sinks ? "the sinks" : `the first ${run.massTokens} tokens`;
    fill("mass", "Sink mass", percent(mass), `of attention is on ${where}${learned}`);
    const others = other ? [] : Object.entries({ window: windowName(step), dense: "dense" }).map(baseline).filter(Boolean);
    const plain = step.generated ? "includes text that it wrote" : "lower is better";
    fill("perplexity", `Perplexity ${step.scoredWords}`, short(step.perplexity), step.uncut ? "all predicted before any eviction" : others.join(" · ") || plain);
    const growth = run.grows ? ", growing" : "";
    const state = run.stateBytes ? ` + ${bytes(run.stateBytes)} state` : "";
    const title = step.ragged ? "Cache of the fullest head" : "Cache";
    fill("cache", title, tokensText(step.cacheTokens), bytes(step.cacheBytes) + (step.ragged ? " in all" : "") + state + growth);
    fill("rate", "Model speed", short(step.rate), `tokens/s, ${step.generated ? "writing" : "reading"}`);
  }
  const cards = Object.entries(tiles).map(([name, parts]) => el(`.card.tile.tile-${name}`, ...parts));
  return { element: el(".tiles", policy, ...cards), needs: ["step", "run"], draw };
}
