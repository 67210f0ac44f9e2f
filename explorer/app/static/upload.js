// An oversized message would drop the kernel's websocket without a word, so sizes are checked here.

import { button, el } from "./dom.js";

function render({ model, el: host }) {
  const input = Object.assign(el("input"), { type: "file", hidden: true });
  input.onchange = async () => {
    const [file] = input.files;
    if (!file) return;
    const { name, size } = file;
    const isZip = (await file.slice(0, 2).text()) === "PK";
    const limit = model.get("limits")[isZip ? "run" : "text"];
    if (size > limit) model.send({ name, size, over: limit });
    else model.send({ name }, undefined, [await file.arrayBuffer()]);
    input.value = "";
  };
  host.append(input, button("Open file", () => input.click(), "A plain-text file, or a saved run"));
}

export default { render };
