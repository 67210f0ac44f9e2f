// The text of the eviction study: click a token to see what the dense model looked at for it.

import { el, exact, percent, visible } from "./dom.js";

export function costView(cost, { point }) {
  const worst = cost.kl.reduce((best, kl, i) => (kl > cost.kl[best] ? i : best), 1);
  const spans = cost.text.map((text, index) => {
    const span = el("span", text.replace(/\n+/g, "↵ "));
    span.dataset.index = index;
    span.style.setProperty("--harm", `${Math.round(70 * Math.sqrt((cost.kl[index] || 0) / Math.max(cost.kl[worst], 0.1)))}%`);
    return span;
  });
  const [text, answer] = [el(".tokens.harmed", ...spans), el("aside")];
  let marked = [];

  function choose(index) {
    const missed = cost.missed[index - 1] ?? [];
    marked.forEach((span) => (span.className = ""));
    marked = [spans[index], ...missed.map(([origin]) => spans[origin])];
    marked.forEach((span, i) => (span.className = i ? "sx-missed" : "sx-is-query"));
    const lines = missed.map(([origin, share]) => el("li", el("span", `“${visible(cost.text[origin].trim() || cost.text[origin])}”`), el("small", `#${origin}`), el("small", percent(share))));
    answer.replaceChildren(
      el("h4", `Predicting “${visible(cost.text[index])}”, token ${index}`),
      el("p.hint", missed.length ? "The dense model looked at these evicted tokens (mean of all heads):" : "Nothing had been evicted."),
      el("ol.likeliest", ...lines),
    );
  }
  text.onclick = ({ target }) => target.dataset.index && choose(+target.dataset.index);
  text.onpointermove = ({ target, clientX, clientY }) => {
    const i = +target.dataset.index;
    const lines = [["stream index", i], ["loss", exact(cost.loss[i])], ["dense loss", exact(cost.dense_loss[i])], ["KL", exact(cost.kl[i])]];
    point(i >= 0 ? () => ({ title: visible(cost.text[i]), lines }) : null, clientX, clientY);
  };
  text.onpointerleave = () => point(null);
  choose(worst);
  requestAnimationFrame(() => (text.scrollTop = spans[worst].offsetTop - text.clientHeight / 2));
  const hint = el("p.hint", "The redder a token, the further its prediction strayed from dense. Click one to box what it missed.");
  return el("", hint, el(".split", text, answer));
}
