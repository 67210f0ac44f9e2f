// @ts-check
// One view's line to the kernel. The kernel only answers, so while the view is looked at it keeps asking for news.

/** @import { Channel } from "./types" */
import { unpack } from "./wire.js";

const BEAT_MILLISECONDS = 2000;
const UNSEEN_MILLISECONDS = 100;
const MISSED_BEATS = 2; // counted, not timed, so that a busy browser does not blame the kernel

/**
 * @param {Channel} channel
 * @param {{ isSeen(): boolean, receive(message: object): void, setConnected(connected: boolean): void }} page
 */
export function createLink(channel, page) {
  const view = Math.random().toString(36).slice(2);
  let [asked, unanswered, nextPull] = [0, 0, 0];

  /** @type {(command: string, values?: unknown[], number?: number, buffers?: ArrayBuffer[]) => void} */
  function post(command, values = [], number = asked, buffers = []) {
    asked = number;
    try {
      if (channel.comm_live) channel.send({ view, do: command, with: values, asked }, undefined, buffers);
    } catch {
      page.setConnected(false); // Jupyter throws if it knows that the kernel is dead
    }
  }

  /** @type {Parameters<Channel["on"]>[1]} */
  function receive(message, buffers) {
    if (message.view !== view) return;
    unanswered = 0;
    page.setConnected(true);
    pullAfter(1000 * message.again);
    page.receive(unpack(message, buffers[0]));
  }

  /** @param {number} milliseconds */
  function pullAfter(milliseconds) {
    clearTimeout(nextPull);
    nextPull = setTimeout(() => (page.isSeen() ? post("pull") : pullAfter(UNSEEN_MILLISECONDS)), milliseconds);
  }

  /** An answer may have been lost, or the kernel may be gone. */
  function beat() {
    if (!channel.comm_live || unanswered >= MISSED_BEATS) page.setConnected(false);
    if (page.isSeen() && unanswered++) post("pull");
  }

  const timer = setInterval(beat, BEAT_MILLISECONDS);
  channel.on("msg:custom", receive);
  return {
    post,
    close() {
      clearInterval(timer);
      clearTimeout(nextPull);
      channel.off("msg:custom", receive);
      post("close");
    },
  };
}
