"""One piece of work that every candidate is given."""

from dataclasses import dataclass, field, replace

import numpy as np

from explorer.studies.replies import Limits

_NO_REPLY = Limits(0)


@dataclass(frozen=True, eq=False)
class Task:
    """Tasks with the same prompt share it: a candidate reads and cuts it once."""

    ids: list[int]
    prompt: int  # how many of them are the prompt, for a policy that cuts or pins one
    scored: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # indices of tokens
    reply: Limits = _NO_REPLY  # of what is then written
    # If given, Dense alone writes the reply, as that task. All are then scored on predicting it.
    dense_writes: "Task | None" = None

    @property
    def length(self) -> int:
        return len(self.ids) + self.reply.tokens

    def scoring_dense_reply(self, limits: Limits) -> "Task":
        """Return the task of predicting what Dense replies to these tokens."""
        writing = self if limits == self.reply else Task(self.ids, self.prompt, reply=limits)
        prompt = min(self.prompt, len(self.ids) - 1)  # see `scoring`
        return replace(self, prompt=prompt, reply=limits, dense_writes=writing)

    def followed_by(self, reply: list[int]) -> "Task":
        """Return the task in which Dense's reply has been written, and is scored too."""
        added = len(self.ids) + np.arange(len(reply))
        return Task(self.ids + reply, self.prompt, np.concatenate([self.scored, added]))

    @property
    def request(self) -> int:
        """The tokens before the last reply, all of which a server would be sent as a prompt."""
        if self.reply.tokens:
            return len(self.ids)
        return int(self.scored[np.diff(self.scored, prepend=-1) > 1][-1]) - 1


def scoring(ids: list[int], scored: np.ndarray) -> Task:
    # The token that follows a prompt is predicted before any cut, so it is never scored.
    return Task(ids, int(scored[0]) - 1, scored)
