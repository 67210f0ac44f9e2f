"""What a layer's attention leaves behind."""

from typing import NamedTuple

from torch import Tensor

from explorer.core.cache.store import Vectors


class Verdict(NamedTuple):
    """What the scores of a layer's heads have decided. `Columns` explains `until`."""

    until: Tensor  # [groups, columns]
    # [groups, the last few tokens, columns]: the scores after each. A key that goes keeps its last.
    scores: Tensor
    merged: Vectors | None = None  # by column and as stored, if the policy has merged keys


class Summary(NamedTuple):
    """The numbers that a trace keeps of attention, each [groups, heads of a group, tokens]."""

    top_logit: Tensor  # of the attended tokens
    top_share: Tensor  # of the attended tokens: the attention on the key with that logit
    sink_mass: Tensor  # of all tokens


class LayerResult(NamedTuple):
    """One layer's part of a pass. A single token's queries and logits have no axis for tokens."""

    queries: Tensor  # [groups, heads of a group, tokens, channels], unrotated
    stored: Vectors  # [groups, tokens, …]: the pass's keys and values, as the cache holds them
    unrounded: Vectors | None  # the same before a format rounded them
    # [groups, heads of a group, attended tokens, columns], and then a model's learned sink.
    logits: Tensor
    voters: Tensor | None = None  # like `logits`, of the tokens that may have a say in a cut
    summary: Summary | None = None  # if it is recorded. A single token's is worked out later
    verdict: Verdict | None = None  # if the layer has scored its keys within the pass
    # [groups, heads of a group, prompt]: the most attention that each key got, once the model has
    # repeated the prompt that this pass ends.
    repeated: Tensor | None = None

    def of_node(self, node: int) -> "LayerResult":
        """Return the part that belongs to one node of a tree."""
        one = slice(node, node + 1)
        return LayerResult(
            queries=self.queries[:, :, one],
            stored=Vectors(*(each[:, one] for each in self.stored)),
            unrounded=self.unrounded and Vectors(*(each[:, one] for each in self.unrounded)),
            logits=self.logits[:, :, one],
            summary=self.summary and Summary(*(each[:, :, one] for each in self.summary)),
        )


def summary_of(logits: Tensor, shares: Tensor, is_sink: Tensor, attended: slice) -> Summary:
    """Sum up `logits` and their softmax, `shares`. `is_sink` is [groups or 1, first columns]."""
    on_front = shares[..., : is_sink.shape[-1]]
    return Summary(
        top_logit=logits[:, :, attended].amax(-1),
        top_share=shares[:, :, attended].amax(-1),
        # A product is one operation, where masking would be two.
        sink_mass=(on_front * is_sink[:, None, None]).sum(-1),
    )
