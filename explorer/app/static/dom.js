// Building elements and wording numbers. Text only ever enters the page as text, never as markup.

export function el(spec = "", ...children) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag || "div");
  element.className = classes.map((name) => `sx-${name}`).join(" ");
  element.append(...children.filter((child) => child !== null && child !== undefined));
  return element;
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function button(name, onclick, title = "") {
  return Object.assign(el("button.button", name), { onclick, title, type: "button" });
}

/** A labelled drop-down; `options` are [value, text] pairs. */
export function picker(label, options, onpick, first) {
  const select = el("select");
  select.setAttribute("aria-label", label);
  select.append(...options.map(([value, text]) => new Option(text, value, false, value === first)));
  select.onchange = () => onpick(select.value);
  return Object.assign(el("label.field", label, select), { select });
}

export function checkbox(label, checked, ontick) {
  const input = Object.assign(el("input"), { type: "checkbox", checked });
  input.onchange = () => ontick(input.checked);
  return el("label.field", input, label);
}

/** A titled panel with one sentence on how to read it. */
export function card(name, title, ...body) {
  const [heading, hint] = [el("h3", title), el("p.hint")];
  const element = el(`section.card.${name}`, el("header", heading, hint), ...body);
  return Object.assign(element, { heading, hint });
}

/** The box for one turn of a chat. `speaker` is a `Speaker` of record/info.py. */
export const turnOf = (speaker) => el(`.turn.by-${["template", "user", "model", "system"][speaker]}`);
export const swatch = (kind, text) => el("span.key", el(`i.swatch.is-${kind}`), text);
export const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.0995 ? 1 : 0)}%`;
export const whole = new Intl.NumberFormat("en-US").format;
export const tokensText = (count) => `${whole(count)} token${count === 1 ? "" : "s"}`;
export const exact = (number) => (Number.isFinite(number) ? number.toPrecision(5) : number === -Infinity ? "-inf" : "–");
export const visible = (label) => label.replaceAll("\n", "↵").replaceAll("\t", "⇥").replace(/^ +$/, "␣");

export function short(number) {
  if (number === null || number === undefined) return "–";
  return number >= 99.5 ? whole(Math.round(number)) : number.toFixed(1);
}

export function bytes(size) {
  const [unit, scale] = size >= 1e9 ? ["GB", 1e9] : size >= 1e6 ? ["MB", 1e6] : ["kB", 1e3];
  return `${(size / scale).toFixed(1)} ${unit}`;
}

export function saveFile(name, blob) {
  const link = Object.assign(document.createElement("a"), { download: name, href: URL.createObjectURL(blob) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
