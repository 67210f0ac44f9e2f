// The text so far, marked by what the cache holds and shaded by the chosen head's attention.

import { makeReadable, tokenPlaces } from "./cursor.js";
import { card, checkbox, el, exact, percent, setText, swatch, turnOf, visible, whole } from "./dom.js";
import { describeKey } from "./pointer.js";
import { currentCache, kindOf, slotOf } from "./store.js";

/** Another head or setting brings the same tokens again, and laying them out anew is slow. */
const looksTheSame = (a, b) => a.text === b.text && a.label === b.label && a.generated === b.generated && a.speaker === b.speaker;
const CHANGES = { pinned: "pinned", hidden: "hidden", valueless: "value removed" };
const CLEAR_WIN = 4; // nats by which one policy must beat the other for the deepest colour

const mainOf = (store) => (store.beside ? store : store.other);

export function textPanel({ store, point, offer, view }) {
  const [opening, gap, flow] = [el("span.tokens"), el("span.gap"), el(".tokens")];
  const likeliest = el("ol.likeliest");
  const choices = Array.from({ length: 5 }, () => [el("span"), el("i"), el("small")]);
  likeliest.append(...choices.map(([label, bar, share]) => el("li", label, el("span.bar", bar), share)));
  const changeKeys = Object.entries(CHANGES).map(([kind, words]) => Object.assign(swatch(kind, words), { kind }));
  const legend = el(".legend", ...["sink", "window", "evicted", "query"].map((kind) => swatch(kind, kind)), ...changeKeys);
  const scroller = el(".scroller", flow);
  const reading = el(".reading", el(".opening", el("", opening, gap), legend), el(".lines", scroller));
  let followed = {};
  scroller.onscroll = () => {
    scroller.isScrolledBack = scroller.scrollTop < 0; // reading it while drawing would force a layout
    const other = element.parentElement.querySelector(`.sx-text${store.beside ? ".sx-second" : ":not(.sx-second)"} .sx-scroller`);
    if (Math.abs(scroller.scrollTop - (scroller.following ?? Infinity)) < 1) return;
    other.scrollTop = scroller.scrollTop;
    other.following = other.scrollTop; // so that its own event is not answered
    scroller.following = null;
  };
  const element = card("text", "Text", el(".split", reading, el("aside", el("h4", "Likeliest next"), likeliest)));
  const raw = checkbox("Raw tokens", Boolean(view.raw), (on) => reading.classList.toggle("sx-raw", (view.raw = on)));
  reading.classList.toggle("sx-raw", Boolean(view.raw));
  element.firstChild.append(raw);
  const spans = new Map();
  // The browser paints what lies near the window, even where it is scrolled out of its box.
  const sight = new IntersectionObserver(
    (changes) => changes.forEach(({ target, isIntersecting }) => target.classList.toggle("sx-unseen", !isIntersecting)),
    { root: flow.parentNode, rootMargin: "24px" },
  );

  function describe(index) {
    const found = describeKey(store, index, currentCache(store));
    const theirs = store.status.mode === "Read" && store.other?.tokens.get(index);
    if (theirs) found.lines.push(["loss under the other", exact(theirs.loss)]);
    return found;
  }
  makeReadable(Object.assign(reading, { role: "application", ariaLabel: "Text" }), point, tokenPlaces(reading, describe, press));
  reading.addEventListener("mouseup", ({ clientX, clientY }) => {
    const { anchorNode, focusNode, isCollapsed } = getSelection();
    const [from, to] = [anchorNode, focusNode].map((node) => (reading.contains(node) ? node.parentElement.index : undefined));
    if (!isCollapsed && from !== to && from !== undefined) setTimeout(() => offer(store, to, { at: [clientX, clientY] }, from));
  });

  const gainOf = (index) => (store.status.mode === "Read" && store.other?.tokens.get(index)?.loss - store.tokens.get(index).loss) || 0;
  const levelOf = (share) => Math.round(5 * Math.sqrt(Math.max(0, Math.min(1, share))));

  function press(index, how) {
    const isColoured = levelOf(Math.abs(gainOf(index)) / CLEAR_WIN) > 0;
    offer(store, index, { ...how, isColoured });
  }

  /** Make the panel hold the `lead` first tokens, and those from `first` to `last`. */
  function arrange(lead, first, last) {
    const wanted = (index) => index < lead || (index >= first && index <= last);
    const outdated = (span) => !looksTheSame(span.token, store.tokens.get(span.index)) || span.index < lead !== (span.parentNode === opening);
    const moved = first < (flow.firstChild?.firstChild.index ?? 0) || [...spans.values()].some((span) => wanted(span.index) && outdated(span));
    for (const [index, span] of spans) {
      if (wanted(index) && !moved) continue;
      const gone = span.parentNode !== opening && span.parentNode.childNodes.length === 1 ? span.parentNode : span;
      sight.unobserve(gone);
      gone.remove();
      spans.delete(index);
    }
    for (let index = opening.childNodes.length; index < lead; index++) opening.append(makeSpan(index, true));
    // In paragraphs, so that a new token lays out only the last, and those out of sight cost nothing.
    for (let index = (flow.lastChild?.lastChild.index ?? first - 1) + 1; index <= last; index++) {
      const [block, { text, speaker }] = [flow.lastChild, store.tokens.get(index)];
      const size = block?.childNodes.length;
      const afterBreak = block?.lastChild.token.text.includes("\n") && !text.includes("\n");
      if (speaker !== undefined) {
        if (block?.lastChild.token.speaker !== speaker) flow.append(turnOf(speaker));
      } else if (!block || (size > 80 && afterBreak) || (size > 240 && text.startsWith(" "))) sight.observe(flow.appendChild(el(".paragraph")));
      flow.lastChild.append(makeSpan(index, false));
    }
  }

  function makeSpan(index, oneLine) {
    const token = store.tokens.get(index);
    // A token that only begins a character has no text of its own; a special token has a label.
    const text = token.text || (token.label.startsWith("‹") ? "" : token.label);
    const breaks = (all) => (token.speaker ? all : `${"↵".repeat(all.length)} `);
    const span = el("span", oneLine ? text.replaceAll("\n", "↵") : text.replace(/\n+/g, breaks));
    Object.assign(span.dataset, text ? { index } : { index, label: token.label });
    spans.set(index, span);
    return Object.assign(span, { index, token });
  }

  /** The reader may scroll back, also during play. Starting to play, or any other move, ends that. */
  function followPlayhead({ index }, { playing }) {
    const hasMoved = playing ? !followed.playing : index !== followed.index;
    if (hasMoved && scroller.isScrolledBack) scroller.scrollTop = 0; // which is its end
    followed = { index, playing };
  }

  function draw() {
    const { step, run, plan, other, status } = store;
    followPlayhead(step, status);
    const judged = other && status.mode === "Read";
    const cache = currentCache(store);
    const lead = Math.min(cache?.sinks || run.massTokens, 16, step.index + 1);
    let first = step.index + 1;
    while (first > lead && store.tokens.has(first - 1) && step.index - first < run.textTokens) first--;
    arrange(lead, first, step.index);
    const { chosen, extending } = mainOf(store);
    const invites = run.live && !other && !run.chat && !run.knockouts.length ? " · click the first to hide it" : "";
    const left = first > lead ? `; ${whole(first - lead)} more not shown` : "";
    setText(gap, `the first ${lead > 1 ? `${lead} tokens` : "token"}${left}${invites}`);

    // Sinks would drown out the rest, so shading is relative to the strongest other key.
    const others = cache?.attention?.filter((_, slot) => cache.origins[slot] >= lead) ?? [];
    const strongest = others.reduce((most, share) => Math.max(most, share), 1e-9);
    for (const [index, span] of spans) {
      const slot = cache ? slotOf(cache, index) : -1;
      const kind = !cache ? "unknown" : slot < 0 ? "evicted" : kindOf(store, index, cache);
      const share = slot < 0 || !cache.attention ? 0 : Math.min(1, cache.attention[slot] / strongest);
      const isApart = index >= (status.parted ?? Infinity);
      const level = !other ? levelOf(share) : judged ? levelOf(plan ? 0 : gainOf(index) / CLEAR_WIN) : 2 * isApart + 3 * (index === status.parted);
      const isMarked = index === store.pointed || (chosen && index >= chosen[0] && index <= chosen[1]);
      const marks = `${span.token.generated ? " sx-generated" : ""}${isMarked ? " sx-pointed" : ""}`;
      const name = `sx-is-${kind} sx-level-${level}${marks}`;
      if (span.look !== name) span.className = span.look = name;
    }
    step.likeliest.forEach(([label, chance], i) => {
      setText(choices[i][0], visible(label));
      choices[i][1].style.width = `${100 * chance}%`;
      setText(choices[i][2], percent(chance));
    });
    const parting = status.parted <= step.index && status.parted !== null ? `The texts part at token ${whole(status.parted)}.` : "The texts are the same so far.";
    const shading = judged ? "Coloured where it predicted better; click to see how." : parting;
    const usual = other ? shading : `${(plan ?? run).summary} Shading is this head's attention.`;
    setText(element.hint, extending ? "Choose the other end of the span. Escape cancels." : usual);
    const parts = run.knockouts.map(({ part }) => (part === "key" ? "hidden" : "valueless"));
    for (const key of changeKeys) key.hidden = !(key.kind === "pinned" ? run.pins.length : parts.includes(key.kind));
    setText(legend.children[1].lastChild, (plan ? plan.scheme : run.positions) ? "window" : "kept");
    legend.firstChild.hidden = !(plan ?? run).sinks;
    flow.classList.toggle("sx-playing", status.playing);
    raw.hidden = !run.chat;
  }
  return { element, needs: ["status", "step", "rows", "tokens", "plan", "pointer", "chosen"], draw };
}
