"""The cache that the model itself is given: it holds a hybrid's recurrent state, and no keys."""

import copy
import inspect
from typing import Any, Self

from torch import Tensor
from transformers import DynamicCache


def cache_keyword(model: Any) -> str:
    """Return what this version of transformers calls the cache in a call."""
    known = inspect.signature(type(model).forward).parameters
    return "cache" if "cache" in known else "past_key_values"


class StateCache(DynamicCache):
    def __init__(self, config: Any, start: int = 0, hidden: int | None = None) -> None:
        """To the model, `start` tokens seem to have gone before.

        Its masks leave out the first `hidden` of them: by default all.
        """
        super().__init__(config=config)
        self.updated: set[int] = set()  # the layers that have made keys
        self.start: Any = start
        self._hidden = start if hidden is None else hidden

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self.updated.add(layer_idx)
        return keys, values

    def update_compressed_states(self, states: Tensor, *_: Any, **__: Any) -> Tensor:
        """Hand back an indexer's keys. What it picks is not used: see `Anatomy.most_keys`."""
        return states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.start

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.start - self._hidden + query_length, self._hidden

    @property
    def tensors(self) -> list[Tensor]:
        fields = [field for layer in self.layers for field in vars(layer).values()]
        items = (x for each in fields for x in (each.values() if type(each) is dict else [each]))
        return [item for item in items if isinstance(item, Tensor)]

    @property
    def state_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor.is_floating_point())

    def copy(self) -> Self:
        """Return an independent copy. A pass runs on one, since it overwrites the state."""
        return copy.deepcopy(self, {id(tensor): tensor.clone() for tensor in self.tensors})

    def become(self, later: Self) -> bool:
        """Take on the state of a copy in place, where a graph expects it.

        Return whether that was done, which it is only if the shapes agree.
        """
        ours = self.tensors
        theirs = later.tensors
        if not ours or [each.shape for each in ours] != [each.shape for each in theirs]:
            return False
        for target, source in zip(ours, theirs, strict=True):
            target.copy_(source)
        return True
