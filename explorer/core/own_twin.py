"""A model whose passes run on a twin of their own, so that its blocks can be watched or skipped."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from explorer.core.checked_model import Model
from explorer.core.model.supported import without_wrapper
from explorer.core.speed.runner import Runner


class OwnTwin:
    """Stands in for a `Model` in an `Engine`."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.runner = Runner(without_wrapper(model.hf_model), model.anatomy)
        lists = _outermost_lists(self.runner.network.twin)
        # Each has a module for every layer. Most models have one such list: that of their blocks.
        self.stacks = [each for each in lists if len(each) == model.config.num_hidden_layers]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _outermost_lists(module: nn.Module) -> Iterator[nn.ModuleList]:
    for child in module.children():
        yield from [child] if isinstance(child, nn.ModuleList) else _outermost_lists(child)
