"""Notices what a user does to their model: adapters, hooks, swapped modules, moves and settings."""

from collections.abc import Iterator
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


class _Container(NamedTuple):
    """One of a module's dictionaries, lists or sets."""

    module_name: str
    module: nn.Module
    field: str  # "" stands for the module's attributes themselves
    live: Any  # a view of its items, which follows it
    held: list[Any]  # its items when the snapshot was taken

    @property
    def has_changed(self) -> bool:
        return len(self.live) != len(self.held) or not all(map(is_, self.live, self.held))


class ModelSnapshot:
    """What every module held. Values of weights are left out, since a twin shares those."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._form = _form(model)
        self._containers = list(_containers(model))
        buffers = (each for name, each in model.named_buffers() if name.endswith("inv_freq"))
        self._frequencies = [each for each in buffers if not each.is_inference()]
        self._edits = self._count_edits()
        # The same in flat lists, which can be compared with no loop in Python.
        self._live = [each.live for each in self._containers]
        self._filled = [each.live for each in self._containers if each.held]
        self._sizes = [len(each.held) for each in self._containers]
        self._items = [item for each in self._containers for item in each.held]

    def change(self) -> ModelChange | None:
        """Return the gravest change since the snapshot. Finding none is quick, for every pass."""
        if _form(self.model) != self._form:
            return ModelChange("its device, precision or vocabulary", may_move_attention=True)
        if self._count_edits() != self._edits:
            return ModelChange("its rotary frequencies", may_move_attention=True)
        same_sizes = list(map(len, self._live)) == self._sizes
        if same_sizes and all(map(is_, chain.from_iterable(self._filled), self._items)):
            return None
        changes = [
            ModelChange(each.module_name or "the top module", _may_move_attention(each))
            for each in self._containers
            if each.has_changed
        ]
        return max(changes, key=lambda each: each.may_move_attention, default=None)

    def _count_edits(self) -> int:
        return sum(each._version for each in self._frequencies)  # noqa: SLF001


def has_users_hooks(model: Any) -> bool:
    """Return whether any module has a hook, other than those that transformers leaves behind."""
    hooks = (x for each in model.modules() for field in HOOKS for x in vars(each)[field].values())
    return any(not str(getattr(x, "__module__", "")).startswith("transformers.") for x in hooks)


def has_users_modules(model: Any) -> bool:
    """Return whether any module's `forward` comes from outside the libraries that build models."""
    homes = {str(getattr(each.forward, "__module__", "")) for each in model.modules()}
    return any(home.partition(".")[0] not in _LIBRARIES for home in homes)


def _form(model: Any) -> tuple[Any, ...]:
    weight = model.get_input_embeddings().weight
    return weight.device, weight.dtype, weight.shape


def _containers(model: Any) -> Iterator[_Container]:
    configs: set[int] = set()  # many modules share one
    for name, module in model.named_modules():
        for field, value in (("", vars(module)), *vars(module).items()):
            if field == "config" and id(value) not in configs:
                configs.add(id(value))
                value = getattr(value, "__dict__", None)
            if field not in _PLAIN and isinstance(value, dict | list | set):
                live = value.values() if isinstance(value, dict) else value
                yield _Container(name, module, field, live, held=list(live))


def _may_move_attention(container: _Container) -> bool:
    """Whether a change to a container calls for a new examination and self-check.

    Most hooks do not, nor does what they store, and so they need not see a check's tokens.
    """
    module = container.module
    if is_rotary(module) or container.field in ("config", "_modules", "_buffers"):
        return True
    if container.field:
        has_children = any(True for _ in module.children())
        return container.field == "_forward_pre_hooks" and has_children
    before = {id(each): each for each in container.held}
    after = {id(each): each for each in container.live}
    changed = [(before | after)[key] for key in before.keys() ^ after.keys()]
    only_data = changed and all(isinstance(x, Tensor | tuple | list | dict) for x in changed)
    return any(map(callable, changed)) or (hasattr(module, "config") and not only_data)
