// @ts-check
// The page's shortcuts, and which keys it leaves to the notebook around it.

/**
 * @param {HTMLElement} root
 * @param {boolean} alone whether the page has the window to itself
 * @param {Record<string, () => void>} shortcuts by key
 * @returns {() => void} what stops listening
 */
export function listenToKeys(root, alone, shortcuts) {
  /** @param {KeyboardEvent} event */
  function onKey(event) {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && key === "Enter")) return;
    if (key !== "Escape") event.stopPropagation(); // in JupyterLab a plain X would cut the cell
    const own = key === " " ? "button, input:not([type=range]), textarea, select" : "input, textarea, select";
    const taken = target instanceof Element && target.matches(own) && !target.matches(".sx-timeline [type=range]");
    if (event.defaultPrevented || taken || !shortcuts[key]) return;
    event.preventDefault();
    shortcuts[key]();
  }

  // What was clicked gives up the focus, so that the space bar plays rather than pressing it again.
  root.onclick = ({ detail, target }) => {
    const keeps = target instanceof Element && target.closest("label, input, textarea, select");
    if (detail && !keeps) root.focus({ preventScroll: true });
  };
  const home = alone ? document.documentElement : root;
  home.addEventListener("keydown", onKey);
  return () => home.removeEventListener("keydown", onKey);
}
