// A drop-down with headings, dressed as ipywidgets' own.

/**
 * @typedef {{ description: string, groups: [string, string[]][], value: string, disabled: boolean }} State
 * @typedef {{
 *   get<K extends keyof State>(name: K): State[K],
 *   set(name: "value", value: string): void,
 *   save_changes(): void,
 *   on(event: string, listener: () => void): void,
 * }} Model
 */

/** @param {{ model: Model, el: HTMLElement }} view */
function render({ model, el: host }) {
  const label = document.createElement("span");
  const select = document.createElement("select");
  label.className = "widget-label";
  label.textContent = model.get("description");
  select.setAttribute("aria-label", model.get("description"));
  host.classList.add("jupyter-widgets", "widget-inline-hbox", "widget-dropdown");
  host.append(label, select);

  function showValue() {
    select.value = model.get("value");
    select.disabled = model.get("disabled");
  }
  function showOptions() {
    const groups = model.get("groups").map(([heading, names]) => {
      const group = document.createElement("optgroup");
      group.label = heading;
      group.append(...names.map((name) => new Option(name)));
      return group;
    });
    select.replaceChildren(...groups);
    showValue();
  }
  select.onchange = () => {
    model.set("value", select.value);
    model.save_changes();
  };
  model.on("change:groups", showOptions);
  model.on("change:value", showValue);
  model.on("change:disabled", showValue);
  showOptions();
}

export default { render };
