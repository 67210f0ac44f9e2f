"""A chat's turns, as they are added to a run's tokens."""

import numpy as np

from explorer.app.state.run_tokens import RunTokens, Turns, tokens_spelling
from explorer.core.checked_model import Model
from explorer.record.info import Speaker
from explorer.text import chat


class Conversation:
    def __init__(self, model: Model, system: str) -> None:
        if not chat.has_template(model.tokenizer):
            raise ValueError(
                f"{model.name} has no chat template. Choose an instruction-tuned model, "
                "such as HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        self._model, self._system = model, system
        self._opening = chat.opening(model.tokenizer, system)
        self.said = 0  # the user's messages that have been added
        self.is_replying = False

    @property
    def system_tokens(self) -> range:
        """Those that come before the user's first turn."""
        return range(len(self._model.vocabulary.encode(self._opening.text, False)[0]))

    def add(self, message: str, tokens: RunTokens) -> Turns:
        turn = chat.turn(self._model.tokenizer, message, not self.said, self._system)
        start = len(tokens.ids)
        ends = np.cumsum([len(text) for text in tokens.add(self._model, turn.text).texts[start:]])

        def around(words: chat.ChatTurn, speaker: Speaker) -> Turns:
            said = tokens_spelling(ends, words.start, words.end)
            return [(start + said.start, speaker), (start + said.stop, Speaker.TEMPLATE)]

        system = around(self._opening, Speaker.SYSTEM) if self._system and not self.said else []
        self.said, self.is_replying = self.said + 1, True
        reply = len(tokens.ids), Speaker.MODEL
        return [(start, Speaker.TEMPLATE), *system, *around(turn, Speaker.USER), reply]

    def end_reply(self, tokens: RunTokens) -> Turns:
        self.is_replying, start = False, len(tokens.ids)
        tokens.add(self._model, chat.closing(self._model.tokenizer))
        return [(start, Speaker.TEMPLATE)]
