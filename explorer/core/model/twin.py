"""A second set of a model's modules, which can be changed while the user's stay as they are."""

import copy
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from transformers import PretrainedConfig

HOOKS = ("_forward_hooks", "_forward_pre_hooks")  # where PyTorch keeps a module's
_MODULE_FIELDS = set(vars(nn.Module()))


def twin_of(model: Any) -> Any:
    """Return a copy of a model's modules and configs, which shares its weights and all else."""
    originals = list(model.modules())
    twins = {id(module): object.__new__(type(module)) for module in originals}
    for module in originals:
        fields = vars(twins[id(module)])
        for name, value in vars(module).items():
            if name in HOOKS:
                hooks = ((key, partial(_call, hook, module)) for key, hook in value.items())
                fields[name] = type(value)(hooks)
            elif name == "_modules":
                fields[name] = {key: _translated(twins, child) for key, child in value.items()}
            elif name in _MODULE_FIELDS:
                fields[name] = copy.copy(value)
            else:
                fields[name] = _translated(twins, value)
        fields.pop("_compiled_call_impl", None)  # `module.compile()` binds it to the original
        fields["training"] = False
    return twins[id(model)]


def _translated(made: dict[int, Any], value: Any) -> Any:
    """Return `value` as a twin holds it. `made` has the twins, by the ids of their originals."""
    if isinstance(value, PretrainedConfig):
        return copy.deepcopy(value, made)
    if isinstance(value, MethodType) and id(value.__self__) in made:
        return MethodType(value.__func__, made[id(value.__self__)])
    if isinstance(value, partial):  # such as the `forward` that Accelerate puts in
        function, *given = (_translated(made, each) for each in (value.func, *value.args))
        return partial(function, *given, **value.keywords)
    return made[id(value)] if isinstance(value, nn.Module) and id(value) in made else value


def _call(hook: Callable[..., Any], original: nn.Module, twin: nn.Module, *arguments: Any) -> Any:
    """Call a user's hook on the original module, and give the twin any attribute that it sets."""
    before = dict(vars(original))
    result = hook(original, *arguments)
    vars(twin).update((name, x) for name, x in vars(original).items() if x is not before.get(name))
    return result
