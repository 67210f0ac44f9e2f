"""The lines of Python that rebuild what is on show."""

from dataclasses import MISSING, fields
from typing import TYPE_CHECKING, Any, cast

from explorer.app.state.session import Session
from explorer.app.state.setup import Document
from explorer.bundle import SAMPLES
from explorer.settings import Settings

if TYPE_CHECKING:
    from explorer.app.state.run import Run

_BEYOND = 200  # characters after the last token read, which may bear on where that ends


def python_code(session: Session) -> str:
    with session.lock:
        shown, index, head = session.shown, session.index, session.head
    if shown is None or shown.setup is None or index < 0:
        raise ValueError("There is no live run to copy")
    setup, info, runs = shown.setup, shown.info, cast("list[Run]", shown.lanes)
    lines = ["import explorer as ex", ""]
    if setup.users_model:
        lines.append("# `model` is the one that you gave to the Explorer.")
    else:
        lines.append(f"model = ex.load({setup.model!r}, dtype={info.dtype!r})")
    # A prompt is cut only once it is whole.
    length = max(index + 1, *(run.first_feed for run in runs))
    given = runs[0].given if setup.mode == "Generate" else length
    lines.append(f"ids = {_ids(runs[0], given)}")
    names = ["stream", "changed" if setup.changes else "second"][: len(runs)]
    for name, run in zip(names, runs, strict=True):
        lines.append(f"{name} = ex.Stream(model, {_call(run.policy)})")
        if 0 < (prompt := run.first_feed) < given:
            lines += [f"{name}.feed(ids[:{prompt}])", f"{name}.feed(ids[{prompt}:])"]
        else:
            lines.append(f"{name}.feed(ids)")
        if length > given:
            lines.append(f"list({name}.generate({length - given}, {_call(setup.decoder)}))")
    lines += [
        f"for step in [{', '.join(f'{name}.at({index})' for name in names)}]:",
        f"    print(step.likeliest, step.attention[{head.layer}, {head.head}])",
    ]
    return "\n".join(lines) + "\n"


def _ids(run: "Run", count: int) -> str:
    """An expression for the run's first tokens: from their text, if that gives them back."""
    setup, ids = run.setup, run.tokens.ids[:count]
    text = setup.document.text if setup.mode == "Read" else setup.prompt
    text = text[: sum(map(len, run.tokens.texts[:count])) + _BEYOND]
    if setup.mode == "Chat" or run.model.tokenizer(text)["input_ids"][:count] != ids:
        return repr(ids)
    samples = (name for name in SAMPLES if setup.document == Document.sample(name))
    name = next(samples, None) if setup.mode == "Read" else None
    source = f"ex.sample_text({name!r})" if name else repr(text)
    return f"model.tokenizer({source})['input_ids'][:{count}]"


def _call(value: Any) -> str:
    """A policy or a decoder: its first two fields, and any other that is not at its default."""
    if not isinstance(value, Settings):
        return repr(list(value) if isinstance(value, tuple) else value)
    arguments = []
    for number, item in enumerate(each for each in fields(value) if each.init):
        text = _call(getattr(value, item.name))
        if item.default is MISSING and item.default_factory is MISSING and not item.kw_only:
            arguments.append(text)
        elif number < 2 or text != repr(item.default):
            arguments.append(f"{item.name}={text}")
    kind = type(value)
    return (
        f"{'ex.' * kind.__module__.startswith('explorer.')}{kind.__name__}({', '.join(arguments)})"
    )
