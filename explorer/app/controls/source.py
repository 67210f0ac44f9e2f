"""The controls for what is run: the model, the mode, and the text, prompt or message."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from explorer import reader
from explorer.app.controls.control import Act, Control, button, choice, named
from explorer.app.controls.knobs import knobs, slider
from explorer.app.controls.upload import LIMITS
from explorer.app.state.page_state import STUDIES_TAB
from explorer.app.state.session import Session
from explorer.app.state.setup import MODES, SAMPLING, Document
from explorer.decoders import DECODERS
from explorer.settings import Knob
from explorer.studies.layouts import GivenText

PASTED = "pasted"  # the draft's id
_OTHER_MODEL, _PASTE = "Another model…", "Paste a text…"
_FILE_KINDS = "A text; rows as JSON, CSV or Parquet, also packed as .gz; a policy; or a saved run"
_MOST_LISTED = 200  # rows; one of more is picked by its number
_FIRST_CHARACTERS = 28


def source_controls(session: Session) -> Iterator[Control]:
    setup, page_state = session.setup, session.page_state

    def pick_model(name: str) -> None:
        page_state.naming_model = name == _OTHER_MODEL
        if not page_state.naming_model:
            session.change(model=name)

    def pick_text(name: str) -> None:
        page_state.pasting = name == _PASTE
        if not page_state.pasting:
            session.read(page_state.documents[name])

    if session.replaying and session.shown:
        yield Control("label", "saved model", "Saved run of", value=session.shown.info.model)
        yield button("Leave the saved run", session.change)
    else:
        names = [setup.given.name, *page_state.models, _OTHER_MODEL]
        models = {name: name.rstrip("/").rpartition("/")[2] for name in names}
        model = _OTHER_MODEL if page_state.naming_model else setup.model
        yield choice("select", "model", "Model", models, model, pick_model)
        if page_state.tab != STUDIES_TAB:
            modes = named(MODES)
            yield choice(
                "switch", "mode", "Mode", modes, setup.mode, lambda x: session.change(mode=x)
            )
        if page_state.tab == STUDIES_TAB or setup.mode == "Read":
            text = _PASTE if page_state.pasting else setup.document.name
            yield choice(
                "select", "text", "Text", named([*page_state.documents, _PASTE]), text, pick_text
            )
            if len(setup.document.rows) > 1 and not page_state.pasting:
                yield _row_picker(session)
    yield Control("file", "file", "Open file", value=LIMITS, help=_FILE_KINDS)


def _row_picker(session: Session) -> Control:
    """Which of a file's chats or texts is read, here and in the studies that take one."""
    setup, rows = session.setup, session.setup.document.rows
    label = "Chat" if rows[0].messages else "Context" if rows[0].questions else "Row"
    numbers = Knob(f"Which of the file's {len(rows):,}", least=1, most=len(rows), slider=len(rows))

    def pick(number: int) -> None:
        session.change(row=numbers.check(label, number) - 1, mode="Read")

    if len(rows) > _MOST_LISTED:
        return slider("row", label, numbers, setup.row + 1, pick)
    texts = {number: f"{number}. {_first_words(row)}" for number, row in enumerate(rows, 1)}
    return choice("select", "row", label, texts, setup.row + 1, pick)


def _first_words(row: GivenText) -> str:
    asked = (message["content"] for message in row.messages if message["role"] == "user")
    words = " ".join(next(asked, row.question or row.text)[: 4 * _FIRST_CHARACTERS].split())
    return words if len(words) <= _FIRST_CHARACTERS else f"{words[:_FIRST_CHARACTERS]}…"


def entry_rows(session: Session) -> dict[str, list[Control]]:
    """The rows in which something is typed."""
    setup, page_state, rows = session.setup, session.page_state, {}
    if session.replaying:
        return {}
    if page_state.naming_model:
        hint = "A name on huggingface.co, such as distilgpt2"
        rows["name"] = _entry("name", "Model name", hint, "Load", partial(_load, session))
    if page_state.pasting and (page_state.tab == STUDIES_TAB or setup.mode == "Read"):
        read = partial(read_pasted, session)
        rows["paste"] = _entry(
            PASTED, "", "Paste a text here", "Read this text", read, look="lines"
        )
    if page_state.tab == STUDIES_TAB or setup.mode == "Read":
        return rows
    if setup.mode == "Generate":
        hint, write = "The start of a text", partial(_generate, session)
        row = _entry("start", "Prompt", hint, "Write", write, value=setup.prompt)
    else:
        hint, say = "Say something, and press Enter", partial(_say, session)
        row = _entry("message", "Message", hint, "Send", say, value=page_state.unsent, look="spent")
        row.append(button("New chat", partial(session.change, messages=())))
        rows["system"] = _system_controls(session)
    return {**rows, "say": [*row, *_decoder_controls(session)]}


def read_pasted(session: Session, text: str) -> None:
    reader.check_length(text)
    session.read(Document("Pasted text", reader.clean(text, "The pasted text")))


def _entry(
    id: str, label: str, hint: str, verb: str, act: Act, value: str = "", look: str = ""
) -> list[Control]:
    draft = Control("draft", id, label, act, value, help=hint, look=look, name=label or hint)
    return [draft, Control("button", verb, verb, act, takes=id)]


def _load(session: Session, name: str) -> None:
    if name := name.strip():
        session.page_state.naming_model = name not in (
            session.setup.given.name,
            *session.page_state.models,
        )
        session.change(model=name)


def _generate(session: Session, prompt: str) -> None:
    session.change(prompt=reader.clean(prompt, "The prompt"))
    session.play(True)


def _say(session: Session, message: str) -> None:
    if message.strip():
        session.page_state.unsent = ""
        session.change(messages=(*session.setup.messages, message))


def _system_controls(session: Session) -> list[Control]:
    def instruct(text: str) -> None:
        session.change(system=text.strip() and reader.clean(text, "The system prompt").strip())

    def pin(on: bool) -> None:
        session.change(pins_system=bool(on))

    setup, about = session.setup, "Without one, the model's template may add its own"
    return [
        Control("word", "system", "System prompt", instruct, setup.system, help=about, look="wide"),
        Control("tick", "pins_system", "Pin it", pin, setup.pins_system, help="Never evict it"),
    ]


def _decoder_controls(session: Session) -> Iterator[Control]:
    def pick(name: str) -> None:
        kind = DECODERS[name]
        session.change(decoder=SAMPLING if kind is type(SAMPLING) else kind())

    decoder = session.setup.decoder
    yield choice("select", "decoder", "Decoder", named(DECODERS), type(decoder).__name__, pick)
    for control in knobs(decoder, lambda new: session.change(decoder=replace(decoder, **new))):
        yield replace(control, name=f"{control.label}, decoder")
