"""Notices what a user does to their model: adapters, hooks, swapped modules, moves and settings."""

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor, nn

from explorer.core.model.rotary import is_rotary
from explorer.core.model.twin import HOOKS

_PLAIN = set(vars(nn.Module())) - {"_modules", "_parameters", "_buffers", *HOOKS}
_LIBRARIES = ("torch", "transformers", "peft", "bitsandbytes")


class ModelChange(NamedTuple):
    where: str
    may_move_attention: bool  # so that the model must be examined and checked again


class ModelSnapshot:
    """What every module held. Values of weights are left out, since a twin shares those."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._form = _form(model)
        self._places: list[tuple[str, nn.Module, str]] = []
        self._live: list[Any] = []  # views of the modules' own containers, which follow them
        configs: set[int] = set()
        for name, module in model.named_modules():
            for field, value in (("", vars(module)), *vars(module).items()):
                if field == "config" and id(value) not in configs:
                    configs.add(id(value))
                    value = getattr(value, "__dict__", None)
                if field not in _PLAIN and isinstance(value, dict | list | set):
                    self._places.append((name, module, field))
                    self._live.append(value.values() if isinstance(value, dict) else value)
        buffers = (x for name, x in model.named_buffers() if name.endswith("inv_freq"))
        self._frequencies = [each for each in buffers if not each.is_inference()]
        self._edits = self._count_edits()
        self._held = [list(each) for each in self._live]
        self._sizes = list(map(len, self._held))
        self._flat = list(chain(*self._held))
        self._filled = list(filter(len, self._live))

    def change(self) -> ModelChange | None:
        """The gravest since the snapshot. Every pass asks, so finding none is quick."""
        if _form(self.model) != self._form:
            return ModelChange("its device, precision or vocabulary", True)
        if self._count_edits() != self._edits:
            return ModelChange("its rotary frequencies", True)
        same_sizes = list(map(len, self._live)) == self._sizes
        if same_sizes and all(map(is_, chain.from_iterable(self._filled), self._flat)):
            return None
        changes = [
            ModelChange(name or "the top module", _may_move_attention(module, field, live, held))
            for (name, module, field), live, held in zip(
                self._places, self._live, self._held, strict=True
            )
            if len(live) != len(held) or not all(map(is_, live, held))
        ]
        return max(changes, key=lambda each: each.may_move_attention, default=None)

    def _count_edits(self) -> int:
        return sum(each._version for each in self._frequencies)  # noqa: SLF001


def has_users_hooks(model: Any) -> bool:
    """transformers leaves hooks of its own behind, once it has been asked for hidden states."""
    hooks = (x for each in model.modules() for field in HOOKS for x in vars(each)[field].values())
    return any(not str(getattr(x, "__module__", "")).startswith("transformers.") for x in hooks)


def has_users_modules(model: Any) -> bool:
    """Return whether any module's `forward` comes from outside the libraries that build models."""
    homes = {str(getattr(each.forward, "__module__", "")) for each in model.modules()}
    return any(home.partition(".")[0] not in _LIBRARIES for home in homes)


def _form(model: Any) -> tuple[Any, ...]:
    weight = model.get_input_embeddings().weight
    return weight.device, weight.dtype, weight.shape


def _may_move_attention(module: nn.Module, field: str, now: Iterable[Any], then: list[Any]) -> bool:
    """Most hooks cannot, nor can what they store, and so they need not see a check's tokens."""
    if is_rotary(module) or field in ("config", "_modules", "_buffers"):
        return True
    if field:
        return field == "_forward_pre_hooks" and any(True for _ in module.children())
    before, after = ({id(each): each for each in values} for values in (then, now))
    changed = [(before | after)[key] for key in before.keys() ^ after.keys()]
    only_data = changed and all(isinstance(x, Tensor | tuple | list | dict) for x in changed)
    return any(map(callable, changed)) or (hasattr(module, "config") and not only_data)
