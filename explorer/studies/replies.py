"""A model's greedy reply, with any thought set apart."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

from explorer import checks
from explorer.core.checked_model import Model
from explorer.core.engine import Engine
from explorer.decoders import Greedy
from explorer.decoders.base import Adjust
from explorer.text import chat, thoughts

_THOUGHT = 2048  # tokens, and at most a quarter of the model's trained length


class Limits(NamedTuple):
    answer: int  # tokens
    thought: int = 0  # tokens beyond those, if the model thinks
    ends_with_line: bool = False  # unless the model has thought

    @property
    def tokens(self) -> int:
        return self.answer + self.thought


@dataclass(frozen=True)
class Asking:
    """How the user wants a model to be asked."""

    reply_tokens: int | None  # in place of all other limits
    template_options: dict[str, Any]
    thought: int

    @classmethod
    def of(cls, model: Model, reply_tokens: int | None, template_options: Any) -> "Asking":
        if reply_tokens is not None:
            checks.whole("reply_tokens", reply_tokens, 1)
        options = chat.check_options(model.tokenizer, template_options)
        room = min(_THOUGHT, (model.trained_length or 4 * _THOUGHT) // 4)
        return cls(reply_tokens, options, room * thoughts.may_think(model.tokenizer, options))

    def limits(self, answer: int, ends_with_line: bool = False, thinks: bool = True) -> Limits:
        if self.reply_tokens:
            return Limits(self.reply_tokens)
        return Limits(answer, self.thought * thinks, ends_with_line)


def write(
    model: Model,
    engine: Engine,
    limits: Limits,
    note: Callable[[int], None] = lambda _: None,
    more_stops: Container[int] = (),
    adjust: Adjust | None = None,
) -> thoughts.Reply:
    """`engine` has read the prompt, and goes on to hold the reply. `note` is told of each token."""
    stops, start = chat.stop_tokens(model.hf_model, model.tokenizer), len(engine)
    prompt, left, reply = engine.tokens[-8:].tolist(), limits.answer, thoughts.Reply("")
    for token in engine.generate(limits.tokens, Greedy(), adjust):
        note(1)
        if token in stops or (token in more_stops and not reply.is_cut_off):
            break
        reply = thoughts.of_tokens(model.tokenizer, engine.tokens[start:].tolist(), prompt)
        left -= not reply.is_cut_off
        has_line = limits.ends_with_line and not reply.has_thought and "\n" in reply.answer.lstrip()
        if has_line or not left:
            break
    return reply
