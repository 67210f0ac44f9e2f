"""Adds up the votes of a prompt's last queries as they go by, for a policy such as SnapKV."""

import numpy as np

from explorer.core.runtime.forward import Pass
from explorer.record.parts import EMPTY


class Ballot:
    def __init__(self, prompt: int, voters: np.ndarray, heads: int) -> None:
        """`voters` [layers] is how many of the prompt's last queries vote."""
        self.prompt = prompt
        self.first_voter = prompt - int(voters.max())
        self.votes: np.ndarray = np.zeros((len(voters), heads, prompt), np.float32)
        self._voters = voters

    def with_votes_of(self, tried: Pass) -> np.ndarray:
        """The votes so far plus those of a pass, which may yet fail to be accepted."""
        if tried.index[-1] < self.first_voter:
            return self.votes
        votes, origins = self.votes.copy(), tried.layout.origins[0, 0]
        for layer, result in enumerate(tried.results):
            rows = int(np.searchsorted(tried.index, self.prompt - self._voters[layer]))
            cast = result.attention[:, :, rows:].sum(2).flatten(0, 1).cpu().numpy()
            votes[layer][:, origins[origins != EMPTY]] += cast[:, origins != EMPTY]
        return votes
