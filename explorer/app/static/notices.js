// Errors, notes on limits, a lost connection, and what stands in for the panels until there is a run.

import { button, el, setText } from "./dom.js";

const LOST = "The kernel does not answer, so this is no longer live. ";
const REMEDIES = {
  true: "Reload the page to go on with these settings; if that fails, start sink-explorer again.",
  false: "It may be busy with another cell. If it has stopped or restarted, run this cell again.",
};

export function noticesPanel({ store, send }) {
  const message = el("span");
  const error = Object.assign(el(".notice.error", message, button("Dismiss", () => send("dismiss"))), { role: "alert" });
  const lost = Object.assign(el(".notice.disconnected", LOST + REMEDIES[store.alone]), { role: "status" });
  const notes = Object.assign(el(".notice"), { role: "status" });
  const output = el("pre");
  const printed = el(".notice.printed", el("span", "Your code printed"), el("", output));

  function draw() {
    const { status, run, beside, connected } = store;
    lost.hidden = connected;
    error.hidden = !status?.error;
    setText(message, status?.error ?? "");
    const all = new Set([status?.note, ...(run?.notes ?? []), ...(beside.run?.notes ?? [])].filter(Boolean));
    notes.hidden = !all.size;
    setText(notes, [...all].join(" "));
    printed.hidden = !status?.printed;
    setText(output, status?.printed ?? "");
  }
  return { element: el(".notices", lost, error, notes, printed), needs: ["status", "run", "connected"], always: true, draw };
}

export function waitingPanel({ store }) {
  const [text, bar] = [el("p"), el("progress")];
  const lesson = el(
    "p.lesson",
    "A language model keeps a key and a value for every token that it has read. To save memory, the " +
      "oldest can be evicted. But models park spare attention on the very first tokens, and collapse " +
      "when those go. Keep a few of them as attention sinks, and the model reads on for ever.",
  );

  function draw() {
    const { status, connected } = store;
    const activity = status ? status.activity : { text: "Starting" };
    const idle = status?.error ? status.remedy : status?.mode === "Chat" ? "Send a message to start the chat." : "";
    setText(text, activity ? `${activity.text}…` : idle);
    showProgress(bar, connected && activity);
  }
  const applies = () => !store.run && store.status?.tab !== "Studies";
  return { element: el(".card.waiting", text, bar, lesson), needs: ["status", "connected"], always: true, applies, draw };
}

export function showProgress(bar, activity) {
  bar.hidden = !activity;
  if (typeof activity?.share === "number") bar.value = activity.share;
  else bar.removeAttribute("value");
}
