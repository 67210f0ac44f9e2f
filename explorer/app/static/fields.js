// @ts-check
// An element for each kind of control. It reports its use, and `update` makes it show a record.

/** @import { Control, Outbox } from "./types" */
import { el, setText } from "./dom.js";

/**
 * @typedef {{ outbox: Outbox, use(value: unknown): void, take(id: string): string | null }} Wiring
 * @typedef {{ element: HTMLElement, update(control: Control): void, take?(): string }} Field
 * @typedef {(control: Control, wiring: Wiring) => Field} Maker
 */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Control} control
 * @param {object} properties
 * @returns {HTMLElementTagNameMap[Tag]}
 */
function input(tag, control, properties = {}) {
  const element = document.createElement(tag);
  Object.assign(element, properties);
  element.ariaLabel = control.name || control.label;
  return element;
}

/** @type {(control: Control, ...children: HTMLElement[]) => HTMLElement} */
const labelled = (control, ...children) => el("label.control", control.label || null, ...children);

/** A box whose text is sent on Enter or on leaving it, and is left alone while it is being edited. */
function entry(/** @type {Control} */ control, /** @type {Wiring["use"]} */ use) {
  const box = input("input", control, { type: "text", spellcheck: false });
  let edited = false;
  box.oninput = () => {
    edited = true;
  };
  box.onchange = box.onblur = () => {
    if (edited) use(box.value);
    edited = false;
  };
  /** @param {string} text */
  function show(text) {
    if (!edited && box.value !== text) box.value = text;
    box.style.setProperty("--characters", String(box.value.length));
  }
  return { box, show };
}

/** @type {Record<Control["kind"], Maker>} */
export const FIELDS = {
  label(control) {
    const value = el("b");
    return { element: el("span.control", control.label || null, value), update: (now) => setText(value, now.value) };
  },

  button(control, { use, take }) {
    const element = Object.assign(el("button.button"), { type: "button" });
    if (control.name) element.ariaLabel = control.name;
    element.onclick = () => use(control.takes ? take(control.takes) : null);
    return { element, update: (now) => setText(element, now.label) };
  },

  errand(control, { outbox }) {
    const onclick = () => outbox.send("fetch", control.value);
    return { element: Object.assign(el("button.button", control.label), { type: "button", onclick }), update() {} };
  },

  select(control, { use }) {
    const select = input("select", control, { onchange: () => use(select.value) });
    let listed = "";
    return {
      element: labelled(control, select),
      update({ options, value }) {
        if (listed !== JSON.stringify(options)) {
          listed = JSON.stringify(options);
          select.replaceChildren();
          for (const [label, group] of Map.groupBy(options, ([, , heading]) => heading)) {
            const home = label ? select.appendChild(Object.assign(el("optgroup"), { label })) : select;
            home.append(...group.map(([key, text]) => new Option(text, key)));
          }
        }
        select.value = String(value);
      },
    };
  },

  switch(control, { use }) {
    const buttons = control.options.map(([key, text]) =>
      Object.assign(el("button.button", text), { type: "button", onclick: () => use(key) }),
    );
    return {
      element: Object.assign(el(".switch", ...buttons), { role: "group", ariaLabel: control.label }),
      update({ options, value }) {
        for (const [i, each] of buttons.entries()) each.ariaPressed = String(options[i][0] === value);
      },
    };
  },

  slider(control, { outbox, use }) {
    const range = input("input", control, { type: "range", className: "sx-range", max: "0" });
    const { box, show } = entry({ ...control, name: `${control.name || control.label}, as a number` }, use);
    /** @param {number} value */
    function showValue(value) {
      show(String(+value.toPrecision(15)));
      range.style.setProperty("--done", `${(100 * (value - +range.min)) / (+range.max - +range.min || 1)}%`);
    }
    range.oninput = () => {
      showValue(range.valueAsNumber);
      outbox.sendLatest(control.id, "use", control.id, range.valueAsNumber);
    };
    return {
      element: el("span.control.slider", control.label, range, box),
      update({ span, value }) {
        const [min, most, step] = span ?? [];
        // It never shrinks, or it would move under a finger that drags it down.
        Object.assign(range, { min, max: Math.max(most ?? 0, +range.max), step, value });
        showValue(Number(value));
      },
    };
  },

  tick(control, { use }) {
    const box = input("input", control, { type: "checkbox", onchange: () => use(box.checked) });
    return {
      element: el("label.control.tick", box, control.label),
      update: ({ value }) => Object.assign(box, { checked: value }),
    };
  },

  word(control, { use }) {
    const { box, show } = entry(control, use);
    return { element: labelled(control, box), update: ({ value }) => show(String(value)) };
  },

  draft(control, { use }) {
    const lines = control.look === "lines";
    const box = input(lines ? "textarea" : "input", control, { placeholder: control.help });
    let given = "";
    function take() {
      const text = box.value;
      if (control.look === "spent") box.value = "";
      return text;
    }
    box.onkeydown = (/** @type {KeyboardEvent} */ { key, shiftKey, ctrlKey, isComposing }) => {
      if (key === "Enter" && !(lines || shiftKey || ctrlKey || isComposing)) use(take());
    };
    return {
      element: el("label.control.draft", control.label || null, box),
      take,
      update({ value }) {
        if (value !== given) box.value = given = String(value);
      },
    };
  },

  file(control, { outbox }) {
    const chooser = input("input", control, { type: "file", hidden: true, multiple: true });
    const limits = /** @type {{ text: number, run: number }} */ (control.value);
    chooser.onchange = async () => {
      outbox.send("dismiss"); // what was said of earlier files
      for (const file of [...(chooser.files ?? [])]) {
        const limit = (await file.slice(0, 2).text()) === "PK" ? limits.run : limits.text;
        if (file.size <= limit) await outbox.sendFile(file);
        else outbox.send("oversize", file.name, file.size, limit);
      }
      chooser.value = "";
    };
    const open = Object.assign(el("button.button", control.label), { type: "button", onclick: () => chooser.click() });
    return { element: el("span", chooser, open), update() {} };
  },
};
