// Runs in the page before anything else: counts frames and bytes, and times the page's answers.

const counts = { frames: 0, bytes: 0, lags: [], since: 0 };
const pageStore = () => document.querySelector(".sx-page").store;
let newestSentAt = null;

globalThis.WebSocket = class extends WebSocket {
  constructor(...address) {
    super(...address);
    this.addEventListener("message", ({ data }) => {
      counts.bytes += data.byteLength ?? data.length;
      // Each message's header holds the time at which the kernel sent it.
      const start = typeof data === "string" ? data : new TextDecoder().decode(data.slice(0, 600));
      newestSentAt = Date.parse(/"date": ?"([^"]+)"/.exec(start)?.[1]) || newestSentAt;
    });
  }
};

addEventListener("sx-painted", () => {
  counts.frames++;
  counts.lags.push(Date.now() - newestSentAt);
});

const withText = (selector, text) =>
  [...document.querySelectorAll(selector)].find((each) => each.checkVisibility() && each.textContent.trim().startsWith(text));

globalThis.bench = {
  reset: () => Object.assign(counts, { frames: 0, bytes: 0, lags: [], since: performance.now() }),
  read: () => ({
    frames: counts.frames,
    bytes: counts.bytes,
    lag: counts.lags.sort((a, b) => a - b)[counts.lags.length >> 1],
    seconds: (performance.now() - counts.since) / 1000,
  }),
  press: (name) => withText("button", name).click(),
  nudge(name, by) {
    const range = document.querySelector(`input[aria-label=${name}]`);
    range.stepUp(by);
    range.dispatchEvent(new Event("input"));
  },
  pick(name, index) {
    const select = document.querySelector(`select[aria-label=${name}]`);
    select.selectedIndex = index;
    select.dispatchEvent(new Event("change"));
  },
  latency: (act, done) =>
    new Promise((resolve) => {
      const began = performance.now();
      addEventListener("sx-painted", function check() {
        if (!done(pageStore())) return;
        removeEventListener("sx-painted", check);
        setTimeout(() => resolve(performance.now() - began)); // after the browser has drawn it
      });
      act(pageStore());
    }),
};
