"""Tells whether a prompt is a whole conversation, or only what follows the tokens of a cache."""

from dataclasses import dataclass, replace
from typing import Any

_CUE = 3  # the last tokens before a reply, such as the end of a template's "assistant" header
_INTO_REPLY = 2  # tokens after a cue, by which a reply is known again
_PHRASE = 8  # tokens in a row, which two different texts seldom share


@dataclass(frozen=True)
class Conversation:
    """How the tokens in one row of a cache came to be there."""

    opening: int = 0  # the length of the first input
    replies: tuple[int, ...] = ()  # the stream indices at which `generate` began to write
    given_in_pieces: bool = False  # whether a prompt has held only what was new

    def with_reply(self, start: int) -> "Conversation":
        return replace(self, replies=(*self.replies, start))

    def is_retold_by(self, prompt: list[int], seen: list[int], tokenizer: Any) -> bool:
        """Whether `prompt` tells the conversation `seen` again, perhaps changed, or follows it.

        A prompt that could be either is refused.
        """
        pairs = enumerate(zip(prompt, seen, strict=False))
        common = next((at for at, (a, b) in pairs if a != b), min(len(prompt), len(seen)))
        if not self.replies and _joins_otherwise(prompt, seen, common, tokenizer):
            return True
        # One first token in common is no evidence, since tokenizers give every text a start token.
        begins_alike = common > 1 or (common == len(prompt) and prompt != seen[-1:])
        # Someone who gives only what is new may well send the first message once more.
        enough = self.opening + 1 if self.given_in_pieces else min(self.opening, len(prompt))
        if common >= max(2, enough):
            return True
        phrases = _stretches(seen[: self.opening], _PHRASE)
        repeats_opening = 2 * len(phrases & _stretches(prompt, _PHRASE)) > len(phrases)
        resembles = begins_alike or repeats_opening
        has_reply = self._has_reply(prompt, seen)
        if resembles and (has_reply or self._has_several_turns(prompt, seen)):
            return True
        if resembles or has_reply:
            raise ValueError(
                "input_ids repeats part of what the cache has read, so it may be a changed "
                "conversation or only its next turn. If it is the whole conversation, call "
                "past_key_values.reset() first. If it is only what is new, give an attention_mask "
                "that covers the earlier tokens too"
            )
        return False

    def _has_reply(self, prompt: list[int], seen: list[int]) -> bool:
        size = _CUE + _INTO_REPLY
        starts = (seen[max(0, start - _CUE) : start + _INTO_REPLY] for start in self.replies)
        return not _stretches(prompt, size).isdisjoint(map(tuple, starts))

    def _has_several_turns(self, prompt: list[int], seen: list[int]) -> bool:
        cue = prompt[-_CUE:]
        is_cue = any(seen[start - _CUE : start] == cue for start in self.replies)
        return is_cue and tuple(cue) in _stretches(prompt[:-_CUE], _CUE)


def _joins_otherwise(prompt: list[int], seen: list[int], common: int, tokenizer: Any) -> bool:
    """Whether `prompt` goes on with the text of `seen`, whose end has become other tokens."""
    if tokenizer is None:
        return common >= max(2, len(seen) - 1)
    return bool(tokenizer.decode(prompt).startswith(tokenizer.decode(seen)))


def _stretches(tokens: list[int], size: int) -> set[tuple[int, ...]]:
    return {tuple(tokens[at : at + size]) for at in range(len(tokens) - size + 1)}
