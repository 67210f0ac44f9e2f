// One forward pass of Lookahead decoding: its guesses, pool, candidates and attention mask.

import { card, el, setText, tokensText, visible, whole } from "./dom.js";
import { box, outline, surface, writeUp } from "./paint.js";

function againstGreedy(compared) {
  if (!compared?.tokens) return "";
  if (compared.parted !== null) return `The text parts from greedy's at token ${whole(compared.parted)}.`;
  return `Greedy decoding wrote the same first ${tokensText(compared.tokens)}.`;
}

export function lookaheadPanel({ store }) {
  const [saving, timing, grid, candidates, pool, poolTitle] = [el("p"), el("p"), el(), el(), el(), el("h4")];
  const sheet = surface("Attention mask of the pass");
  const body = el(
    ".pass",
    el("", el("h4", "Guesses: a column becomes an n-gram"), grid, el(".verdict", saving, timing)),
    el("", poolTitle, pool),
    el("", el("h4", "Candidates: green agrees with greedy"), candidates),
    el(".mask", el("h4", "Who sees whom in the pass"), sheet.element),
  );
  const element = card("lookahead", "Lookahead", body);
  const table = (rows, kind = () => "") =>
    el("table.chips", ...rows.map((row, r) => el("tr", ...row.map((label, c) => el(`td${kind(r, c)}`, visible(label))))));

  function draw(palette) {
    const pass = store.step.lookahead;
    const best = Math.max(0, ...pass.agreed);
    setText(element.hint, `This pass accepted ${tokensText(1 + best)}. ${againstGreedy(pass.timing)}`);
    saving.replaceChildren(el("b", (pass.tokens / pass.passes).toFixed(2)), ` tokens per pass (step compression): ${whole(pass.tokens)} in ${whole(pass.passes)}`);
    const { tokens, ours, greedy } = pass.timing ?? {};
    timing.hidden = !tokens;
    if (tokens) {
      const detail = ` greedy's wall time: ${ours.toFixed(1)} s against ${greedy.toFixed(1)} s for the first ${tokens} tokens`;
      timing.replaceChildren(el("b", `${(ours / greedy).toFixed(2)}×`), detail);
    }
    grid.replaceChildren(table(pass.grid, () => ".guess"));
    setText(poolTitle, `Pool: newest of ${whole(pass.poolSize)} n-grams`);
    pool.replaceChildren(table(pass.pool.slice(0, 8)));
    const rows = pass.candidates.map((tail) => [pass.current, ...tail]);
    const none = el("p.hint", `No n-gram in the pool begins with “${visible(pass.current)}”.`);
    candidates.replaceChildren(rows.length ? table(rows, (r, c) => (c <= pass.agreed[r] ? ".agreed" : ".refused")) : none);

    const { pen, width, height } = sheet.begin();
    const count = Math.round(Math.sqrt(pass.mask.length));
    const guesses = pass.grid.flat().length;
    const [left, cell] = [22, Math.min(width - 24, height - 2) / count];
    box(pen, palette.window, 0, 1, 18, cell * count);
    writeUp(pen, "cache", 9, (cell * count) / 2, palette.card, "center");
    pass.mask.forEach((sees, i) => {
      const [row, column] = [Math.floor(i / count), i % count];
      const colour = column === 0 ? palette.query : column <= guesses ? palette.accent : palette.good;
      if (sees) box(pen, colour, left + column * cell, 1 + row * cell, cell - 0.5, cell - 0.5);
    });
    outline(pen, palette.line, left - 0.5, 0.5, cell * count + 1, cell * count + 1, 1);
  }
  return { element, needs: ["step"], applies: () => store.step.lookahead, draw };
}
