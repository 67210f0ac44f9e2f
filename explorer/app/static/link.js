// @ts-check
// One view's line to the kernel. While it is looked at it beats, and it is connected while beats are answered.

/** @import { Channel } from "./types" */
import { unpack } from "./wire.js";

const BEAT_MILLISECONDS = 2000;
const MISSED_BEATS = 2; // counted, not timed, so that a busy browser does not blame the kernel

/**
 * @param {Channel} channel
 * @param {{ isSeen(): boolean, receive(message: object): void, setConnected(connected: boolean): void }} page
 */
export function createLink(channel, page) {
  const view = Math.random().toString(36).slice(2);
  let [asked, unanswered] = [0, 0];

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
    if ("alive" in message) {
      unanswered = 0;
      page.setConnected(true);
    } else page.receive(unpack(message, buffers[0]));
  }

  function beat() {
    if (!channel.comm_live || unanswered >= MISSED_BEATS) page.setConnected(false);
    if (!page.isSeen()) return;
    unanswered++;
    post("beat");
  }

  const timer = setInterval(beat, BEAT_MILLISECONDS);
  channel.on("msg:custom", receive);
  return {
    post,
    close() {
      clearInterval(timer);
      channel.off("msg:custom", receive);
      post("close");
    },
  };
}
