"""The controls for what is run: the model, the mode, and the text, prompt or message."""

import ipywidgets as w

from explorer import reader
from explorer.app.controls.form import Form, line, reveal, styled
from explorer.app.controls.knobs import Knobs
from explorer.app.controls.upload import Upload
from explorer.app.state.session import Session
from explorer.app.state.setup import MODELS, MODES, Document, Setup
from explorer.bundle import SAMPLES
from explorer.core.decoders import DECODERS

_OTHER_MODEL, _PASTE = "Another model…", "Paste a text…"


class SourceControls(Form):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._models = list(dict.fromkeys([session.setup.model, *MODELS]))
        self._documents = {title: Document.sample(name) for name, title in SAMPLES.items()}
        self._spent: list[w.Text] = []  # entries to empty

        self.model = self.watch(w.Dropdown(description="Model"), self._choose_model)
        self.mode = self.watch(w.ToggleButtons(options=MODES), lambda x: session.change(mode=x))
        self.text = self.watch(w.Dropdown(description="Text"), self._choose_text)
        self.header = [self.model, styled(self.mode, "sx-modes"), self.text, Upload(session)]

        self.name = self._entry("Model name", "A name on huggingface.co, such as distilgpt2")
        self.pasted = styled(w.Textarea(placeholder="Paste a text here", rows=3), "sx-grow")
        self.prompt = self._entry("Prompt", "The start of a text")
        self.message = self._entry("Message", "Say something, and press Enter")
        self.watch(self.name, self._load)
        self.watch(
            self.prompt, lambda text: session.change(prompt=reader.clean(text, "The prompt"))
        )
        self.watch(self.message, self._send)
        self.decoder = self.watch(
            w.Dropdown(description="Decoder", options=list(DECODERS)), self._choose_decoder
        )
        self._knobs = Knobs(session)
        new_chat = self.button("New chat", lambda: session.change(messages=()))
        # An entry sends its value on Enter or on losing the focus, which a click on these causes.
        self._lines = {
            "name": line(self.name, self.button("Load", lambda: None)),
            "paste": line(self.pasted, self.button("Read this text", self._read_pasted)),
            "Generate": line(self.prompt, self.button("Generate", lambda: session.play(True))),
            "Chat": line(self.message, self.button("Send", lambda: None), new_chat),
            "decoder": line(self.decoder, self._knobs.box),
        }
        self.lines = list(self._lines.values())

    def show(self, setup: Setup) -> None:
        models = dict.fromkeys([*self._models, setup.model])
        own = {name: doc for name, doc in self._documents.items() if name in SAMPLES.values()}
        if setup.document.name not in own:
            self._documents = own | {setup.document.name: setup.document}
        with self.writing():
            short = [(name.rstrip("/").rpartition("/")[2], name) for name in models]
            self.model.options = [*short, (_OTHER_MODEL, _OTHER_MODEL)]
            self.text.options = [*self._documents, _PASTE]
            self.model.value, self.text.value = setup.model, setup.document.name
            self.mode.value, self.prompt.value = setup.mode, setup.prompt
            self.decoder.value = type(setup.decoder).__name__
        self._knobs.show([setup.decoder])

    def sync(self, setup: Setup, live: bool) -> None:
        reveal(self._lines["name"], self.model.value == _OTHER_MODEL)
        reveal(self._lines["paste"], self.text.value == _PASTE)
        reveal(self._lines["decoder"], live and setup.mode != "Read")
        for mode in ("Generate", "Chat"):
            reveal(self._lines[mode], live and setup.mode == mode)
        with self.writing():
            while self._spent:
                self._spent.pop().value = ""

    def _entry(self, label: str, hint: str) -> w.Text:
        entry = w.Text(description=label, placeholder=hint, continuous_update=False)
        return styled(entry, "sx-grow")

    def _choose_model(self, name: str) -> None:
        if name == _OTHER_MODEL:
            self.session.set()
        else:
            self.session.change(model=name)

    def _load(self, name: str) -> None:
        if name.strip():
            self._spent.append(self.name)
            self.session.change(model=name.strip(), imposed=True)

    def _choose_text(self, title: str) -> None:
        if title == _PASTE:
            self.session.set()
        else:
            self.session.change(document=self._documents[title], mode="Read", imposed=True)

    def _read_pasted(self) -> None:
        reader.check_length(self.pasted.value)
        document = Document("Pasted text", reader.clean(self.pasted.value, "The pasted text"))
        self.session.change(document=document, mode="Read", imposed=True)

    def _send(self, message: str) -> None:
        if message.strip():
            self._spent.append(self.message)
            self.session.say(message)

    def _choose_decoder(self, name: str) -> None:
        kind = DECODERS[name]
        # With a seed, a run that is recomputed after a slider has moved can be compared.
        seeded = {"seed": 0} if "seed" in kind.knobs() else {}
        self.session.change(decoder=kind(**seeded), imposed=True)
