// @ts-check
// Numbers the user's commands, so that the page knows which of them its frames already reflect.

/** @import { Outbox } from "./types" */

const PIECE_BYTES = 4_000_000; // a message of over 10 MB would drop Jupyter's connection without a word

/**
 * @param {(command: string, values: unknown[], asked: number, buffers?: ArrayBuffer[]) => void} post
 * @param {() => void} onChange
 * @returns {Outbox}
 */
export function createOutbox(post, onChange) {
  let asked = 0;
  /** @type {Map<number, string>} */
  const unheard = new Map();
  /** @type {{ key: string, command: string, values: unknown[] } | null} */
  let held = null;

  /** @type {(command: string, values: unknown[], buffers?: ArrayBuffer[]) => void} */
  function ask(command, values, buffers) {
    unheard.set(++asked, command);
    post(command, values, asked, buffers);
    onChange();
  }

  function release() {
    const waiting = held;
    held = null;
    if (waiting) ask(waiting.command, waiting.values);
  }

  return {
    send(command, ...values) {
      release();
      ask(command, values);
    },
    sendLatest(key, command, ...values) {
      if (held?.key !== key) release();
      held = { key, command, values };
      if (!unheard.size) release();
    },
    async sendFile(file) {
      release();
      for (let at = 0; at < file.size; at += PIECE_BYTES) {
        ask("piece", [at], [await file.slice(at, at + PIECE_BYTES).arrayBuffer()]);
      }
      ask("file", [file.name]);
    },
    heard(number) {
      for (const each of unheard.keys()) if (each <= number) unheard.delete(each);
      if (!unheard.size) release();
    },
    awaits: (name) => [...unheard.values(), held?.command].some((each) => each && (!name || each === name)),
  };
}
