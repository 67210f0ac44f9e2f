// The text of the eviction study: click a token to see what the dense model looked at for it.

import { makeReadable, tokenPlaces } from "./cursor.js";
import { el, exact, percent, turnOf, visible } from "./dom.js";

export function costView(cost, { point }) {
  const worst = cost.kl.reduce((best, kl, i) => (kl > cost.kl[best] ? i : best), 1);
  const spans = cost.text.map((text, index) => {
    const span = text ? el("span", text.replace(/\n+/g, "↵ ")) : el("small", cost.label[index]);
    span.dataset.index = index;
    span.style.setProperty("--harm", `${Math.round(70 * Math.sqrt((cost.kl[index] || 0) / Math.max(cost.kl[worst], 0.1)))}%`);
    return span;
  });
  const turns = cost.turns.filter(([start]) => start < spans.length).map(([start, speaker], at) => {
    const turn = turnOf(speaker);
    turn.append(...spans.slice(start, cost.turns[at + 1]?.[0]));
    return turn;
  });
  const [text, answer] = [el(".tokens.harmed", ...(turns.length ? turns : spans)), el("aside")];
  const nameOf = (index) => visible(cost.label[index].trim() || cost.label[index]);
  let marked = [];

  function choose(index) {
    const missed = cost.missed[index - 1] ?? [];
    marked.forEach((span) => (span.className = ""));
    marked = [spans[index], ...missed.map(([origin]) => spans[origin])];
    marked.forEach((span, i) => (span.className = i ? "sx-missed" : "sx-is-query"));
    const lines = missed.map(([origin, share]) => el("li", el("span", `“${nameOf(origin)}”`), el("small", `#${origin}`), el("small", percent(share))));
    answer.replaceChildren(
      el("h4", `Predicting “${nameOf(index)}”, token ${index}`),
      el("p.hint", missed.length ? "The dense model looked at these evicted tokens (mean of all heads):" : "Nothing had been evicted."),
      el("ol.likeliest", ...lines),
    );
  }
  function describe(i) {
    const lines = [["stream index", i], ["loss", exact(cost.loss[i])], ["dense loss", exact(cost.dense_loss[i])], ["KL", exact(cost.kl[i])]];
    return { title: visible(cost.label[i]), lines };
  }
  makeReadable(Object.assign(text, { role: "application", ariaLabel: "Text, by the cost of eviction" }), point, tokenPlaces(text, describe, choose));
  choose(worst);
  requestAnimationFrame(() => (text.scrollTop = spans[worst].offsetTop - text.clientHeight / 2));
  const hint = el("p.hint", "The redder a token, the further its prediction strayed from dense. Click one to box what it missed.");
  return el("", hint, el(".split", text, answer));
}
