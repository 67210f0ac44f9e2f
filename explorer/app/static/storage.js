// @ts-check
// What the browser keeps over a reload. Where it refuses to, as in a sandboxed frame, nothing is kept.

/** @param {"localStorage" | "sessionStorage"} place @param {string} name */
export function recall(place, name) {
  try {
    return JSON.parse(window[place].getItem(`sink-explorer ${name}`) ?? "null");
  } catch {
    return null;
  }
}

/** @param {"localStorage" | "sessionStorage"} place @param {string} name @param {unknown} value */
export function remember(place, name, value) {
  try {
    window[place].setItem(`sink-explorer ${name}`, JSON.stringify(value));
  } catch {}
}
