"""A stand-in for the browser: it receives an Explorer's frames, and keeps what they say."""

import threading

import numpy as np
from numpy.testing import assert_allclose

import explorer as ex
from explorer.app.state.choices import SHARING


def unpack(value, buffers):
    if isinstance(value, list):
        return [unpack(item, buffers) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("$") == "runs":
        return np.repeat(value["steps"], value["counts"]).cumsum().astype(int)
    if "$" in value:
        return np.frombuffer(buffers[0][value["from"] : value["to"]], value["$"])
    return {key: unpack(item, buffers) for key, item in value.items()}


class View:
    def __init__(self, explorer, acknowledges=True):
        self.explorer, self.session, self.controls = explorer, explorer.session, explorer._controls
        self.parts, self.rows, self.tokens, self.files = {}, {}, {}, {}
        self.frames = self.bytes = 0
        self._acknowledges = acknowledges
        self._changed = threading.Condition()
        explorer._screen.send = self._receive
        self.do("open")

    def do(self, command, *values):
        self.explorer._screen._receive(
            None, {"view": "test", "do": command, "with": list(values)}, []
        )

    def _receive(self, message, buffers):
        with self._changed:
            self.bytes += len(repr(message)) + sum(map(len, buffers))
            message = unpack(message, buffers)
            if file := message.get("file"):
                self.files[file["name"]] = file["data"].tobytes()
            if frame := message.get("frame"):
                self._apply(frame)
            self._changed.notify_all()
        if frame and self._acknowledges:
            self.do("painted", frame["number"])

    def _apply(self, frame):
        self.frames += 1
        self.parts |= frame
        if "restart" in frame:
            self.rows, self.tokens = {}, {}
        if tokens := frame.get("tokens"):
            self.tokens = {at: text for at, text in self.tokens.items() if at not in tokens["drop"]}
            self.tokens |= zip(tokens["index"].tolist(), tokens["text"], strict=True)
        if rows := frame.get("rows"):
            self.rows = {at: row for at, row in self.rows.items() if at not in rows["drop"]}
            self.rows |= {row["index"]: row for row in rows["add"]}

    def until(self, condition):
        with self._changed:
            assert self._changed.wait_for(condition, 60)

    def rest(self):
        """Wait until both threads have run out of work."""
        loops = self.explorer._worker.loop, self.explorer._painter
        while not all(loop.wait(0) for loop in loops):
            assert all(loop.wait(60) for loop in loops)
        return self

    def knob(self, name):
        kind = type(self.session.setup.policy.unwrapped)
        self.until(lambda: kind in self.controls.policy.knobs.controls)
        return self.controls.policy.knobs.controls[kind][name]

    def assert_equals_fresh_run(self, model):
        """The frames must agree with a new Stream under the settings that the controls show."""
        self.rest()
        setup, index = self.session.setup, self.parts["step"]["index"]
        assert not self.parts["status"]["stale"]
        knobs = {
            control.description.lower().replace(" ", "_"): control.value
            for control in self.controls.policy.knobs.box.children
        }
        controls = self.controls.policy
        sharing = SHARING.get(controls.sharing.value)
        around = dict([knobs.popitem()]) if sharing else {}
        policy = self.session.choices.kinds[controls.picker.value](**knobs)
        policy = sharing(policy, **around) if sharing else policy
        policy = ex.Quantized(policy, controls.bits.value) if controls.bits.value else policy
        assert (policy, self.controls.source.mode.value) == (setup.policy, setup.mode)

        stream = ex.Stream(model, policy)
        if setup.mode == "Read":
            ids = model.tokenizer(setup.document.text)["input_ids"]
            stream.feed(ids[: setup.prompt_tokens])
            stream.feed(ids[setup.prompt_tokens : index + 1])
        else:
            stream.feed(setup.prompt)
            list(stream.generate(max(0, index + 1 - len(stream)), setup.decoder))
        head = tuple(self.parts["restart"])
        assert sorted(self.rows) == list(range(max(0, index - 127), index + 1))
        for at, row in self.rows.items():
            step = stream.trace[at]
            real = (*head, step.origins[head] >= 0)
            assert row["origins"].tolist() == step.origins[real].tolist()
            assert row["positions"].tolist() == step.positions[real].tolist()
            assert_allclose(np.exp(row["logAttention"]), step.attention[real], atol=1e-3)
        assert all(text == stream.trace[at].text for at, text in self.tokens.items())
        assert_allclose(
            self.parts["step"]["sinkMass"], stream.trace[index].sink_mass.ravel(), atol=1e-3
        )
        assert self.parts["series"]["x"][-1] == index
        return stream
