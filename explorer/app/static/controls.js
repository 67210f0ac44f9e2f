// @ts-check
// Keeps the rows of controls as the kernel describes them.

/** @import { Control, Outbox, Store } from "./types" */
/** @import { Field } from "./fields.js" */
import { el } from "./dom.js";
import { FIELDS } from "./fields.js";

const MOST_TYPED_BYTES = 10_000_000;

/** @param {Store} store @param {Outbox} outbox */
export function createControls(store, outbox) {
  /** @type {Map<string, HTMLElement>} */
  const rows = new Map();
  /** Those that have gone are kept too, with any draft in them. @type {Map<string, Field>} */
  const fields = new Map();

  /** @param {string} name */
  function row(name) {
    const element = rows.get(name) ?? Object.assign(el(`.line.row-${name}`), { hidden: true });
    rows.set(name, element);
    return element;
  }

  /** @param {string} id */
  function take(id) {
    const field = fields.get(`draft ${id}`);
    return field?.element.isConnected && field.take ? field.take() : null;
  }

  /** @param {Control} control */
  function fieldOf(control) {
    /** @param {unknown} value */
    function use(value) {
      const { size } = new Blob([JSON.stringify(value)]);
      if (size <= MOST_TYPED_BYTES) outbox.send("use", control.id, value);
      else outbox.send("oversize", "The text", size, MOST_TYPED_BYTES);
    }
    const key = `${control.kind} ${control.id}`;
    const field = fields.get(key) ?? FIELDS[control.kind](control, { outbox, use, take });
    const { element } = field;
    fields.set(key, field);
    element.classList.add(...(control.look.match(/\S+/g) ?? []).map((name) => `sx-${name}`));
    if (control.kind !== "draft") element.title = control.help;
    for (const part of [element, ...element.querySelectorAll("input, select")]) {
      part.toggleAttribute("disabled", control.disabled);
    }
    field.update(control);
    Object.assign(element.dataset, { id: control.id, heir: control.heir ?? "" });
    return element;
  }

  function draw() {
    if (outbox.awaits("use")) return; // these records are older than what the user has just done
    const focused = [...fields.values()].find(({ element }) => element.contains(document.activeElement))?.element;
    const page = focused?.closest(".sx-page");
    for (const [name, element] of rows) {
      const wanted = (store.controls?.[name] ?? []).map(fieldOf);
      element.hidden = !wanted.length;
      // Those that stay are not moved, which would cost them the focus.
      for (const child of [...element.children]) if (!wanted.some((each) => each === child)) child.remove();
      for (const [i, child] of wanted.entries()) {
        if (element.children[i] !== child) element.insertBefore(child, element.children[i] ?? null);
      }
    }
    if (focused && !focused.isConnected) {
      const heir = page?.querySelector(`[data-id="${focused.dataset.heir}"]`);
      const next = heir?.querySelector("select, input") ?? heir ?? page;
      if (next instanceof HTMLElement) next.focus({ preventScroll: true });
    }
  }
  return { row, draw };
}
