"""A stand-in for the browser: it receives an Explorer's frames, and keeps what they say."""

import threading
import time

import numpy as np
from numpy.testing import assert_allclose

import explorer as ex
from explorer.app.state.choices import SHARING
from explorer.policies.changes import with_changes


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


class Lane:
    def __init__(self):
        self.parts, self.rows, self.tokens = {}, {}, {}

    def apply(self, frame):
        self.parts |= frame
        if "restart" in frame:
            self.rows, self.tokens = {}, {}
        if tokens := frame.get("tokens"):
            self.tokens = {at: text for at, text in self.tokens.items() if at not in tokens["drop"]}
            self.tokens |= zip(tokens["index"].tolist(), tokens["text"], strict=True)
        if rows := frame.get("rows"):
            self.rows = {at: row for at, row in self.rows.items() if at not in rows["drop"]}
            self.rows |= {row["index"]: row for row in rows["add"]}

    def assert_shows(self, trace):
        index, head = self.parts["step"]["index"], tuple(self.parts["restart"])
        assert sorted(self.rows) == list(range(max(0, index - 127), index + 1))
        for at, row in self.rows.items():
            step = trace[at]
            real = (*head, step.origins[head] >= 0)
            assert row["origins"].tolist() == step.origins[real].tolist()
            assert row["positions"].tolist() == step.positions[real].tolist()
            assert_allclose(np.exp(row["logAttention"]), step.attention[real], atol=1e-3)
        assert all(text == trace[at].text for at, text in self.tokens.items())
        assert_allclose(self.parts["step"]["sinkMass"], trace[index].sink_mass.ravel(), atol=1e-3)
        assert self.parts["series"]["x"][-1] == index


class View(Lane):
    def __init__(self, explorer, kept=None):
        super().__init__()
        self.explorer, self.session, self.beside = explorer, explorer.session, Lane()
        self.files, self.open, self._asker = {}, True, None
        self.frames = self.bytes = self.asked = self._again = 0
        explorer.screen.channel.send = self._receive
        self.do("open", kept)

    def do(self, command, *values, buffers=()):
        self.asked += command != "pull"
        self.open = self.open and command != "close"
        message = {"view": "test", "do": command, "with": list(values), "asked": self.asked}
        self._asker = threading.current_thread()
        self.explorer.screen._receive(None, message, buffers)
        self._asker = None
        return self

    def controls(self, row=None):
        """As the page last heard of them, by id."""
        self.until(lambda: self.parts.get("heard") == self.asked)
        rows = self.parts["controls"]
        return {each["id"]: each for name in rows if row in (None, name) for each in rows[name]}

    def control(self, name):
        [found] = [x for x in self.controls().values() if (x["name"] or x["label"]) == name]
        return found

    def use(self, name, value=None):
        return self.do("use", self.control(name)["id"], value)

    def upload(self, name, data):
        return self.do("piece", 0, buffers=[data]).do("file", name)

    @property
    def error(self):
        return self.rest().parts["status"]["error"]

    def _receive(self, message, buffers):
        assert self._asker is threading.current_thread(), "this is no answer"
        self.bytes += len(repr(message)) + sum(map(len, buffers))
        message = unpack(message, buffers)
        self.files |= {name: data.tobytes() for name, data in message.get("files", ())}
        self._again = message["again"]
        if frame := message["frame"]:
            self.frames += 1
            self.apply(frame)
            self.beside.apply(frame.get("beside", {}))

    def until(self, condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline, "it never came about"
            time.sleep(min(self._again, 0.02))
            self.do("pull")
        return self

    def rest(self):
        """Wait until the worker has run out of work, and all of it has arrived."""
        if not self.open or self.explorer._closed:
            assert self.explorer._worker.loop.wait(90)
            return self
        return self.do("pull").until(lambda: self._again == 0.5)  # as it is only at rest

    def policy(self, field="policy"):
        """What the controls say."""
        shown = {id.removeprefix(f"{field}."): x["value"] for id, x in self.controls(field).items()}

        def values(kind):
            named = {name: f"{kind.__name__}.{name}" for name in kind.knobs()}
            return {name: shown[id] for name, id in named.items() if id in shown}

        kind = self.session.choices.kinds[shown.get("policy") or shown["against"]]
        given = {
            name: float(value) if kind.knobs()[name].plain else value
            for name, value in values(kind).items()
        }
        if str(given.get("when")).isdecimal():
            given["when"] = int(given["when"])
        policy, sharing = kind(**given), SHARING.get(shown.get("share"))
        policy = sharing(policy, **values(sharing)) if sharing else policy
        policy = ex.Shifted(policy) if shown.get("shift") else policy
        return ex.Quantized(policy, format=shown["format"]) if shown.get("format") else policy

    def assert_equals_fresh_run(self, model):
        """The frames must agree with new Streams under the settings that the controls show."""
        self.rest()
        setup, index, streams = self.session.setup, self.parts["step"]["index"], []
        assert not self.parts["status"]["stale"]
        assert self.control("Mode")["value"] == setup.mode
        assert bool(self.beside.parts["run"]) == (len(setup.policies) == 2)
        lanes = [(self, "policy"), (self.beside, "rival")]
        for (lane, field), policy in zip(lanes, setup.policies, strict=False):
            bare = self.policy("policy" if setup.what_if.changes else field)
            assert bare == with_changes(policy, [])
            stream = ex.Stream(model, policy)
            if setup.mode == "Read":
                ids = model.tokenizer(setup.text.text)["input_ids"]
                stream.feed(ids[: setup.prompt_length])
                stream.feed(ids[setup.prompt_length : index + 1])
            else:
                stream.feed(setup.prompt)
                list(stream.generate(max(0, index + 1 - len(stream)), setup.decoder))
            lane.assert_shows(stream.trace)
            streams.append(stream)
        return streams[0]
