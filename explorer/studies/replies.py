"""A model's greedy reply, with any thought set apart."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from explorer import checks
from explorer.core.batching import Job
from explorer.core.checked_model import Model
from explorer.core.engine import Engine, Recorder
from explorer.core.writing import next_token
from explorer.decoders import Greedy
from explorer.text import chat, thoughts

_THOUGHT = 2048  # tokens, and at most a quarter of the model's trained length


class Limits(NamedTuple):
    answer: int  # tokens
    thought: int = 0  # tokens beyond those, if the model thinks
    ends_with_line: bool = False  # unless the model has thought

    @property
    def tokens(self) -> int:
        return self.answer + self.thought

    def at_most(self, tokens: int | None) -> "Limits":
        return self._replace(answer=tokens, thought=0) if tokens and self.tokens > tokens else self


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
    more_stops: Collection[int] = (),
    may_be_empty: bool = True,
    recorder: Recorder | None = None,
) -> Job[thoughts.Reply]:
    """`engine` has read the prompt, and goes on to hold the reply. `note` is told of each token."""
    stops = chat.stop_tokens(model.hf_model, model.tokenizer)
    start = len(engine)
    prompt = engine.tokens[-8:].tolist()
    greedy = Greedy().begin(engine)

    def unless_a_stop(scores: Tensor) -> Any:
        banned = torch.tensor([*stops, *more_stops], device=scores.device)
        return greedy(scores.index_fill(0, banned, -torch.inf))

    left = limits.answer
    reply = thoughts.Reply("")
    for written in range(limits.tokens):
        choose = greedy if written or may_be_empty else unless_a_stop
        token = yield from next_token(engine, choose, recorder)
        note(1)
        if token in stops or (token in more_stops and not reply.is_cut_off):
            break
        reply = thoughts.of_tokens(model.tokenizer, engine.tokens[start:].tolist(), prompt)
        if not reply.is_cut_off:
            left -= 1
        has_line = limits.ends_with_line and not reply.has_thought and "\n" in reply.answer.lstrip()
        if has_line or not left:
            break
    return reply
