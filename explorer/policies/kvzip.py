import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from explorer.policies.base import Allowance, Repetition, ScoreBasedPolicy
from explorer.policies.view import View
from explorer.settings import knob
from explorer.text import chat
from explorer.text.vocabulary import Vocabulary, common_start

if TYPE_CHECKING:
    from torch import Tensor

_SINKS = 4  # they always stay
_PIECE = 2048  # tokens that are repeated at a time
_CUE = 8  # tokens before a later piece, which tell the model where it begins
_FIRST_REQUEST = "\n\nRepeat the previous context exactly."
_LATER_REQUEST = "\n\nRepeat the part of the previous context exactly, starting with"


@dataclass(frozen=True)
class KVzip(ScoreBasedPolicy):
    """KVzip (arXiv 2505.23416): keep the keys that the model needs in order to repeat the prompt.

    A key's score is the most attention that it gets from any token of the repetition, in any head
    of its group. All layers share one budget. The keys that lose are freed, where kvpress
    masks them. As in kvpress, a chat template's opening is not repeated, and so scores 0.
    """

    picker_group = "By score, once after the prompt"
    summary = (
        "Makes the model repeat the prompt, and keeps the keys that it needed for that. "
        "It is made for a context that many questions share."
    )
    score_name = "the most attention that it got while the model repeated the prompt"
    when = "prompt"
    shares_between = "heads"
    shares_across_layers = True
    repeats_prompt = True

    capacity: int = knob(256, "Prompt tokens kept, on average", least=_SINKS + 1, slider=1024)

    @classmethod
    def sized(cls, tokens: int) -> Self:
        return cls(max(tokens, _SINKS + 1))

    @property
    def size(self) -> int:
        return self.capacity

    def allowances(self, layers: int, prompt: int | None) -> list[Allowance]:
        return [Allowance(self.capacity, protected=0, safeguard=0)] * layers

    def repetitions(self, prompt: Sequence[int], vocabulary: Vocabulary) -> list[Repetition]:
        def ids(text: str) -> list[int]:
            return vocabulary.encode(text, starts_stream=False)[0]

        opening = 0
        after = "\n"
        if chat.has_template(vocabulary.tokenizer):
            usual = chat.turn(vocabulary.tokenizer, "Hello")
            direct = chat.turn(vocabulary.tokenizer, "Hello", enable_thinking=False)
            opening = max(common_start(prompt, ids(x.text[: x.start])) for x in (usual, direct))
            after = direct.text[direct.end :]

        repetitions = []
        for start in range(opening, len(prompt), _PIECE):
            stop = min(start + _PIECE, len(prompt))
            request = ids(_FIRST_REQUEST)
            if start > opening:
                request = [*ids(_LATER_REQUEST), *prompt[start - _CUE : start]]
            tokens = [*request, *ids(after), *prompt[start:stop]]
            repetitions.append(Repetition(tokens, range(start, stop), _SINKS))
        return repetitions

    def score(self, view: View) -> "Tensor":
        return view.attention.amax(1).masked_fill(view.origins < _SINKS, math.inf)
