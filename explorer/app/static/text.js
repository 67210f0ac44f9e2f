// The text so far, marked by what the cache holds and shaded by the chosen head's attention.

import { card, el, percent, setText, swatch, visible, whole } from "./dom.js";
import { describeKey } from "./pointer.js";
import { currentCache, kindOf, slotOf } from "./store.js";

const MOST_SPANS = 1200;

export function textPanel({ store, point }) {
  const [opening, gap, flow] = [el("span.tokens"), el("span.gap"), el(".tokens")];
  const likeliest = el("ol.likeliest");
  const choices = Array.from({ length: 5 }, () => [el("span"), el("i"), el("small")]);
  likeliest.append(...choices.map(([label, bar, share]) => el("li", label, el("span.bar", bar), share)));
  const legend = el(".legend", ...["sink", "window", "evicted", "query"].map((kind) => swatch(kind, kind)));
  const reading = el(".reading", el(".opening", opening, gap), el(".scroller", flow));
  const element = card("text", "Text", el(".split", reading, el("aside", el("h4", "Likeliest next"), likeliest)));
  element.firstChild.append(legend);
  const spans = new Map();

  reading.onpointermove = ({ target, clientX, clientY }) => {
    const describe = () => describeKey(store, +target.dataset.index, currentCache(store));
    point(target.dataset.index ? describe : null, clientX, clientY);
  };
  reading.onpointerleave = () => point(null);

  /** Make `parent` hold the tokens from `first` to `last`, touching only those that changed. */
  function arrange(parent, first, last) {
    for (const span of [...parent.children]) {
      if (span.index >= first && span.index <= last && span.token === store.tokens.get(span.index)) continue;
      span.remove();
      if (spans.get(span.index) === span) spans.delete(span.index);
    }
    let next = parent.firstChild;
    for (let index = first; index <= last; index++) {
      if (next?.index === index) next = next.nextSibling;
      else parent.insertBefore(makeSpan(index, parent === opening), next);
    }
  }

  function makeSpan(index, oneLine) {
    const token = store.tokens.get(index);
    // A token that only begins a character has no text of its own; a special token has a label.
    const text = token.text || (token.label.startsWith("‹") ? "" : token.label);
    const span = el("span", oneLine ? text.replaceAll("\n", "↵") : text.replace(/\n+/g, (all) => `${"↵".repeat(all.length)} `));
    span.dataset.index = index;
    spans.set(index, span);
    return Object.assign(span, { index, token });
  }

  function draw() {
    const { step, run } = store;
    const cache = currentCache(store);
    const lead = Math.min(cache?.sinks || run.massTokens, 16, step.index + 1);
    let first = step.index + 1;
    while (first > lead && store.tokens.has(first - 1) && step.index - first < MOST_SPANS) first--;
    arrange(opening, 0, lead - 1);
    arrange(flow, first, step.index);
    setText(gap, first > lead ? `the first ${lead} tokens; ${whole(first - lead)} more are not shown` : `the first ${lead} tokens`);

    // Sinks would drown out the rest, so shading is relative to the strongest other key.
    const others = cache?.attention?.filter((_, slot) => cache.origins[slot] >= lead) ?? [];
    const strongest = others.reduce((most, share) => Math.max(most, share), 1e-9);
    for (const [index, span] of spans) {
      const slot = cache ? slotOf(cache, index) : -1;
      const kind = !cache ? "unknown" : slot < 0 ? "evicted" : kindOf(store, index, cache);
      const share = slot < 0 || !cache.attention ? 0 : Math.min(1, cache.attention[slot] / strongest);
      const marks = `${span.token.generated ? " sx-generated" : ""}${index === store.pointed ? " sx-pointed" : ""}`;
      const name = `sx-is-${kind} sx-level-${Math.round(5 * Math.sqrt(share))}${marks}`;
      if (span.className !== name) span.className = name;
    }
    step.likeliest.forEach(([label, chance], i) => {
      setText(choices[i][0], visible(label));
      choices[i][1].style.width = `${100 * chance}%`;
      setText(choices[i][2], percent(chance));
    });
    setText(element.hint, `${run.summary} Shading is this head's attention.`);
    setText(legend.children[1].lastChild, run.positions ? "window" : "kept");
    legend.firstChild.hidden = !run.positions;
  }
  return { element, needs: ["step", "rows", "tokens", "plan", "pointer"], draw };
}
