// Errors, notes on limits, and what stands in for the panels until there is a run.

import { button, el, setText } from "./dom.js";

export function noticesPanel({ store, send }) {
  const message = el("span");
  const error = el(".notice.error", message, button("Dismiss", () => send("dismiss")));
  error.setAttribute("role", "alert");
  const notes = el(".notice");
  const [waitingText, bar] = [el("p"), el("progress")];
  const lesson = el(
    "p.lesson",
    "A language model keeps a key and a value for every token that it has read. To save memory, the " +
      "oldest can be evicted. But models park spare attention on the very first tokens, and collapse " +
      "when those go. Keep a few of them as attention sinks, and the model reads on for ever.",
  );
  const waiting = el(".card.waiting", waitingText, bar, lesson);

  function draw() {
    const { status, run } = store;
    error.hidden = !status.error;
    setText(message, status.error.replace(/^(.*[^.\n])$/, "$1."));
    const all = [status.note, ...(run?.notes ?? [])].filter(Boolean);
    notes.hidden = !all.length;
    setText(notes, all.join(" "));
    waiting.hidden = Boolean(run) || status.tab !== "Live";
    const idle = status.error ? "Choose another model or text above." : "Send a message to start the chat.";
    setText(waitingText, status.activity ? `${status.activity.text}…` : idle);
    showProgress(bar, status.activity);
  }
  return { element: el(".notices", error, notes, waiting), needs: ["status", "run"], always: true, draw };
}

export function showProgress(bar, activity) {
  bar.hidden = !activity;
  if (typeof activity?.share === "number") bar.value = activity.share;
  else bar.removeAttribute("value");
}
