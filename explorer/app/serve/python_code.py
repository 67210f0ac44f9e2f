"""The lines of Python that rebuild what is on show."""

from dataclasses import MISSING, fields
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from explorer.app.frames.scored import scored_tokens
from explorer.app.state.session import Session
from explorer.app.state.setup import Document
from explorer.bundle import SAMPLES
from explorer.settings import Settings

if TYPE_CHECKING:
    from explorer.app.state.run import Run

_BEYOND = 200  # characters after the last token read, which may bear on where that ends


def python_code(session: Session) -> str:
    with session.lock:
        shown, index = session.shown, session.index
    if shown is None or shown.setup is None or index < 0:
        raise ValueError("There is no live run to copy")
    setup, info, runs = shown.setup, shown.info, cast("list[Run]", shown.lanes)
    lines = ["import explorer as ex", "import numpy as np", ""]
    if setup.users_model:
        lines.append("# `model` is the one that you gave to the Explorer.")
    else:
        lines.append(f"model = ex.load({setup.model!r}, dtype={info.dtype!r})")
    feeds = [_feeds(run, index) for run in runs]
    lines.append(f"ids = {_ids(runs[0], max(each[-1] for each in feeds))}")
    names = ["stream", "changed" if setup.what_if.changes else "second"][: len(runs)]
    for name, run, ends in zip(names, runs, feeds, strict=True):
        lines.append(f"{name} = ex.Stream(model, {_call(run.policy)})")
        if len(ends) == 1:
            lines.append(f"{name}.feed(ids[:{ends[0]}])")
        else:
            lines += [f"for end in {ends}:", f"    {name}.feed(ids[len({name}) : end])"]
        if (written := index + 1 - ends[-1]) > 0:
            lines.append(f"list({name}.generate({written}, {_call(setup.decoder)}))")
    lines += [
        f"for run in [{', '.join(names)}]:",
        f"    step = run.at({index})",
        "    print(run.policy.label)",
        '    print(f"  sink mass {step.sink_mass.mean():.1%}")',
    ]
    if index >= (first := scored_tokens(runs, index).first):
        losses = f"run.nll[{first - 1}:{index}]"
        lines.append(f'    print(f"  perplexity {{np.exp({losses}.mean()):,.1f}}")')
    lines.append('    print(f"  cache {step.cache_tokens:,} tokens, {step.cache_bytes:,} bytes")')
    return "\n".join(lines) + "\n"


def _feeds(run: "Run", index: int) -> list[int]:
    """Return where each feed ends, of those that repeat the run up to step `index`."""
    last = run.given if run.setup.mode == "Generate" else index + 1
    ends = [last]
    if run.facts.format:  # rounding magnifies the last bits, so the very same passes are needed
        starts = np.flatnonzero(run.records.numbers["starts_pass"]).tolist()
        ends = [end for end in starts if end < last]
        ends.append(next((end for end in starts if end >= last), max(last, len(run.trace))))
    prompt = [run.first_feed] if run.first_feed else []  # it is cut only once it is whole
    return prompt + [end for end in ends if end > run.first_feed]


def _ids(run: "Run", count: int) -> str:
    """An expression for the run's first tokens: from their text, if that gives them back."""
    setup, ids = run.setup, run.tokens.ids[:count]
    text = setup.text.text if setup.mode == "Read" else setup.prompt
    text = text[: sum(map(len, run.tokens.texts[:count])) + _BEYOND]
    if setup.mode == "Chat" or run.model.tokenizer(text)["input_ids"][:count] != ids:
        return repr(ids)
    samples = (name for name in SAMPLES if setup.document == Document.sample(name))
    name = next(samples, None) if setup.mode == "Read" else None
    source = f"ex.sample_text({name!r})" if name else repr(text)
    return f"model.tokenizer({source})['input_ids'][:{count}]"


def _call(value: Any) -> str:
    """A policy or a decoder: its first two fields, and any other that is not at its default."""
    if isinstance(value, type):
        return f"{'ex.' * value.__module__.startswith('explorer.')}{value.__name__}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_call, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_call(each)}" for key, each in value.items()) + "}"
    if not isinstance(value, Settings):
        return repr(value)
    arguments = []
    for number, item in enumerate(each for each in fields(value) if each.init):
        text = _call(getattr(value, item.name))
        if item.default is MISSING and item.default_factory is MISSING and not item.kw_only:
            arguments.append(text)
        elif number < 2 or text != repr(item.default):
            arguments.append(f"{item.name}={text}")
    return f"{_call(type(value))}({', '.join(arguments)})"
