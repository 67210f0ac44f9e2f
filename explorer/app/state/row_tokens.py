"""The tokens of one row of a file, as the studies read it, and who speaks each."""

import numpy as np

from explorer.app.state.run_tokens import RunTokens, tokens_spelling
from explorer.core.checked_model import Model
from explorer.record.info import Speaker
from explorer.studies.layouts import GivenText
from explorer.studies.texts import tokenized
from explorer.text.chat import has_template
from explorer.text.transcript import Template

_SPEAKERS = {"system": Speaker.SYSTEM, "assistant": Speaker.MODEL}  # a tool counts as the user


def tokens_of_row(model: Model, row: GivenText) -> RunTokens:
    if row.text:
        return RunTokens().add(model, row.text, starts_stream=True)
    [read] = tokenized(model, [row], None)
    if not row.messages:  # a question, which may be in the chat template or not
        return RunTokens().add(model, read.text, starts_stream=not has_template(model.tokenizer))

    tokens = RunTokens().add(model, read.text)
    ends = np.cumsum([len(text) for text in tokens.texts])
    speakers = np.full(len(ends), Speaker.TEMPLATE)
    if row.tools:  # only the template knows how they are spelled, so all of its opening is shown
        speakers[: read.system] = Speaker.SYSTEM
    for role, start, end in Template(model.tokenizer, {}).transcript(row.messages, row.tools).spans:
        speakers[tokens_spelling(ends, start, end)] = _SPEAKERS.get(role, Speaker.USER)
    changes = np.flatnonzero(np.diff(speakers, prepend=-1))
    tokens.turns = [(int(index), int(speakers[index])) for index in changes]
    return tokens
