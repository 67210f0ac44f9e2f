"""One token of a run, as the query."""

from collections.abc import Callable

import numpy as np

from explorer.record.detail import Detail
from explorer.record.info import EMPTY, RunInfo


class Step:
    """What the model saw and predicted at one token.

    Arrays of shape [layers, heads, keys] list the keys oldest first and the query itself last.
    They exist while `has_attention` is true; everything else is kept for the whole run.
    """

    def __init__(
        self,
        info: RunInfo,
        numbers: np.ndarray,
        text: str,
        label: Callable[[int], str],
        detail: Detail | None,
    ) -> None:
        """`numbers` holds every token up to this one, because keys' norms are looked up there."""
        self._info, self._numbers, self._label, self._kept = info, numbers, label, detail
        own = numbers[-1]
        self.index = len(numbers) - 1
        self.token_id = int(own["token_id"])
        self.text = text
        self.generated = bool(own["generated"])
        self.loss = float(own["loss"])
        self.cache_tokens = int(own["cache_tokens"])
        self.cache_bytes = int(own["cache_bytes"])
        self.sink_mass: np.ndarray = own["sink_mass"].copy()

    def __repr__(self) -> str:
        return f"Step(index={self.index}, token_id={self.token_id}, text={self.text!r})"

    @property
    def label(self) -> str:
        """The token on its own; a part of a character shows as its bytes."""
        return self._label(self.token_id)

    @property
    def likeliest(self) -> list[tuple[str, float]]:
        """The five likeliest next tokens, as labels with their probabilities."""
        own = self._numbers[-1]
        labels = map(self._label, own["likeliest_ids"].tolist())
        return list(zip(labels, own["likeliest_probabilities"].tolist(), strict=True))

    @property
    def rounding_error(self) -> np.ndarray | None:
        """[2, layers]: of this token's keys and of its values, over their length, if rounded."""
        is_rounded = "rounding_error" in (self._numbers.dtype.names or ())
        return self._numbers[-1]["rounding_error"].copy() if is_rounded else None

    @property
    def has_attention(self) -> bool:
        return self._kept is not None

    @property
    def attention(self) -> np.ndarray:
        return np.exp(self._detail.log_attention()).astype(np.float32)

    @property
    def attention_logits(self) -> np.ndarray:
        """The scores before the softmax; -inf pads heads that hold fewer keys than others."""
        return self._detail.logits.astype(np.float32)

    @property
    def origins(self) -> np.ndarray:
        """Each key's stream index. Heads that hold fewer keys than others are padded with -1."""
        return self._per_head(self._detail.origins)

    @property
    def positions(self) -> np.ndarray:
        """The position id that each key had in this step."""
        return self._per_head(self._detail.positions)

    @property
    def key_norms(self) -> np.ndarray:
        return self._norms("key_norm", 0)

    @property
    def value_norms(self) -> np.ndarray:
        return self._norms("value_norm", 1)

    @property
    def scores(self) -> np.ndarray | None:
        """What the keys are ranked by, under a policy that evicts by score at every step."""
        scores = self._detail.scores
        return None if scores is None else self._per_head(scores)

    @property
    def learned_sink_mass(self) -> np.ndarray | None:
        """[layers, heads]: attention on the model's own sink logit, if it has one (gpt-oss)."""
        return 1 - self.attention.sum(-1) if self._info.learned_sink else None

    @property
    def _detail(self) -> Detail:
        if self._kept is None:
            raise ValueError(
                f"step {self.index} is older than the attention that this trace keeps; "
                f"stream.at({self.index}) recomputes it, and a larger memory_mb keeps more"
            )
        return self._kept

    def _per_head(self, array: np.ndarray) -> np.ndarray:
        if array.shape[1] > 1:
            array = np.repeat(array, self._info.heads // array.shape[1], axis=1)
        return np.broadcast_to(array, self._detail.logits.shape)

    def _norms(self, name: str, part: int) -> np.ndarray:
        if self._detail.norms is not None:
            return self._per_head(self._detail.norms[part])
        origins = self._detail.origins
        layers, groups, _ = np.ogrid[: self._info.layers, : self._info.groups, :1]
        norms = self._numbers[name][origins, layers, groups]
        return self._per_head(np.where(origins == EMPTY, np.float32("nan"), norms))
