"""The single token's pass on the CPU, with each layer as one call of compiled code.

A layer is exported as a function of its weights and inputs, so that all layers of a kind share
their code, under any policy and at any size of the cache.
"""

import sys
import time
from collections.abc import Callable, Sequence
from functools import cache
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from explorer.core.attention.single import Single
from explorer.core.cache.storage import Storage
from explorer.core.forward import Checkpoint
from explorer.core.model.anatomy import Anatomy
from explorer.core.model.guards import warn_of_plain_step
from explorer.core.model.network import AttentionHook, Network
from explorer.core.model.products import SummedLinear, speed_up
from explorer.core.model.twin import HOOKS
from explorer.core.results import LayerResult
from explorer.core.speed.compiler import Compilation

_Outputs = tuple[Tensor, Tensor, list[LayerResult]]
_PATIENCE_SECONDS = 5.0  # of plain steps, after which "auto" begins to compile
_MOST_KINDS = 5  # of block to compile, the output layer included
_PLAIN = (type(None), bool, int, float, str, Storage)


class CompiledStep:
    """Runs the steps that it can, once it is ready, and leaves the rest to the plain network."""

    def __init__(self, hf_model: Any, anatomy: Anatomy, plain: Network, at_once: bool) -> None:
        self._hf_model = hf_model
        self._anatomy = anatomy
        self._plain = plain
        self._at_once = at_once
        self._plain_seconds = 0.0
        self._compilation: Compilation | None = None
        self._failed = False
        self.ready = False

    def run(
        self, ids: Tensor, inputs: Sequence[Single], checkpoint: Checkpoint, *_: Any
    ) -> _Outputs:
        fits = not self._failed and all(map(_fits, inputs))
        if fits and self.ready and self._assumptions.hold():
            return self._network.run(ids, _uniform(inputs), checkpoint)
        if fits and not self.ready and (self._at_once or self._plain_seconds > _PATIENCE_SECONDS):
            try:  # before the step itself, since its trials write to the same free column
                self._prepare(ids, _uniform(inputs))
            except Exception as error:
                self._failed = True
                self._compilation = None
                if self._at_once:
                    warn_of_plain_step("not compiled", error)
        began = time.perf_counter()
        outputs = self._plain.run(ids, inputs, checkpoint)
        if fits:
            self._plain_seconds += time.perf_counter() - began
        return outputs

    def _prepare(self, ids: Tensor, inputs: Sequence[Single]) -> None:
        if self._compilation is None:
            self._compilation = Compilation(self._export(ids, inputs), quietly=not self._at_once)
        if (functions := self._compilation.result(wait=self._at_once)) is None:
            return
        if not self._assumptions.hold():
            raise RuntimeError("the model changed while it was compiled")
        for block in self._blocks:
            block.function = functions[block.kind]
        # Layers that seem alike may still differ, for example by their number.
        limit = 1e-3 if self._anatomy.dtype == torch.float32 else 0.05
        logits = self._plain.run(ids, inputs)[0]
        error = (self._network.run(ids, inputs)[0] - logits).norm()
        if not error <= limit * (logits - logits.mean()).norm():
            raise RuntimeError("its logits differ from the plain step's")
        self.ready = True
        self._compilation = None

    def _export(self, ids: Tensor, inputs: Sequence[Single]) -> list[Any]:
        self._network = network = Network(self._hf_model)
        network.attend_in(self._anatomy)
        self._assumptions = _Assumptions(network.twin)
        layers = enumerate(_layers(network))
        self._blocks = [_Block(module, network.hooks[index]) for index, module in layers]
        self._blocks.append(_Block(network.twin.get_output_embeddings(), AttentionHook()))
        network.run(ids, inputs)
        kinds: dict[str, _Block] = {}
        for block in self._blocks:
            first = kinds.setdefault(block.signature(), block)
            block.kind = list(kinds.values()).index(first)
        if len(kinds) > _MOST_KINDS:
            raise RuntimeError(f"the model has {len(kinds) - 1} kinds of layer")
        programs = [block.exported() for block in kinds.values()]
        for block in self._blocks:
            block.forget_call()
        return programs


class _Block:
    """Takes the place of a module's `forward`. Until it has a `function`, it notes the call."""

    def __init__(self, module: nn.Module, hook: AttentionHook) -> None:
        speed_up(module, SummedLinear)
        self._module = module
        self._hook = hook
        self._forward = module.forward
        self._weights = dict(module.named_parameters()) | dict(module.named_buffers())
        self.function: Callable[[list[Tensor]], list[Tensor]] | None = None
        self.kind = 0
        self._is_traced = False
        module.forward = self

    def __call__(self, *args: Any, **options: Any) -> Any:
        hook = self._hook
        if self._is_traced:
            return self._forward(*args, **options)
        if self.function is None:
            output = self._forward(*args, **options)
            self._call = _Parts((args, options, hook.layer))
            self._outputs = _Parts((output, hook.result))
            return output
        if hook.checkpoint:
            hook.checkpoint()
        given = [x for x in tree_flatten((args, options, hook.layer))[0] if isinstance(x, Tensor)]
        # The compiled code trusts that its tensors are laid out as they were when it was exported.
        tensors = self.function([x.contiguous() for x in (*self._weights.values(), *given)])
        output, hook.result = self._outputs.filled(tensors)
        return output

    def signature(self) -> str:
        """Return a text that is equal for modules that should compute alike."""
        settings = [
            (type(part), name, value)
            for part in self._module.modules()
            for name, value in vars(part).items()
            if isinstance(value, _PLAIN) and name not in ("layer_idx", "layer_id")
        ]
        cache_axes = self._cache_axes()
        tensors = [*self._weights.values(), *self._call.tensors]
        shapes = [
            [None if (id(x), at) in cache_axes else n for at, n in enumerate(x.shape)]
            for x in tensors
        ]
        return repr((settings, self._call.spec, self._call.others, shapes))

    def exported(self) -> Any:
        if not all(isinstance(each, _PLAIN) for each in self._call.others):
            raise RuntimeError("its layers are given objects that hold state")

        def function(*tensors: Tensor) -> list[Tensor]:
            weights = dict(zip(self._weights, tensors, strict=False))
            args, options, self._hook.layer = self._call.filled(tensors[len(weights) :])
            output = torch.func.functional_call(self._module, weights, args, options)
            return _Parts((output, self._hook.result)).tensors

        module = nn.Module()
        module.forward = function
        cache_axes = self._cache_axes()
        size = torch.export.Dim("columns", min=2)
        tensors = [*self._weights.values(), *self._call.tensors]
        sizes = tuple(
            {at: size for at in range(x.ndim) if (id(x), at) in cache_axes} for x in tensors
        )
        examples = tuple(torch.empty(x.shape, dtype=x.dtype) for x in tensors)
        self._is_traced = True
        try:
            program = torch.export.export(module, examples, dynamic_shapes=(sizes,), strict=False)
        finally:
            self._is_traced = False
            self._hook.layer = self._hook.result = None
        if program.constants:
            raise RuntimeError("its layers hold tensors that are neither weights nor buffers")
        return program

    def forget_call(self) -> None:
        """Drop the noted call's tensors, which would keep a stream's cache alive."""
        self._call.tensors = []
        self._outputs.tensors = []

    def _cache_axes(self) -> set[tuple[int, int]]:
        """Return the id of each tensor that has the cache's columns, with that axis."""
        _args, _options, single = self._call.filled(self._call.tensors)
        if single is None:
            return set()
        by_column = {(id(each), 1) for each in single.cached}
        return by_column | {(id(single.is_anchor), 2), (id(single.bias), 2)}


class _Parts:
    """Nested arguments or results, taken apart into their tensors and all the rest."""

    def __init__(self, tree: Any) -> None:
        leaves, self.spec = tree_flatten(tree)
        self._is_tensor = [isinstance(each, Tensor) for each in leaves]
        self.tensors = [each for each in leaves if isinstance(each, Tensor)]
        self.others = [each for each in leaves if not isinstance(each, Tensor)]

    def filled(self, tensors: Sequence[Tensor]) -> Any:
        """Return the same arguments or results, with other tensors in them."""
        new = iter(tensors)
        others = iter(self.others)
        leaves = [next(new if is_tensor else others) for is_tensor in self._is_tensor]
        return tree_unflatten(leaves, self.spec)


class _Assumptions:
    """Notices what compiled code would miss: a patch, a global hook, or a reshaped weight."""

    def __init__(self, model: nn.Module) -> None:
        classes = {type(each) for each in model.modules()}
        homes = [*classes, *{sys.modules[each.__module__] for each in classes}]
        self._functions = [
            (home, [name for name, value in vars(home).items() if callable(value)])
            for home in homes
        ]
        self._weights = [*model.parameters(), *model.buffers()]
        self._before = self._now()
        self._forms = self._forms_now()

    def _forms_now(self) -> list[tuple[torch.Size, torch.dtype]]:
        return [(each.shape, each.dtype) for each in self._weights]

    def _now(self) -> list[Any]:
        return [vars(home).get(name) for home, names in self._functions for name in names]

    def hold(self) -> bool:
        has_hooks = any(getattr(nn.modules.module, f"_global{name}") for name in HOOKS)
        is_patched = not all(map(is_, self._now(), self._before))
        return not (has_hooks or is_patched) and self._forms_now() == self._forms


def _uniform(inputs: Sequence[Single]) -> list[Single]:
    """Give every policy's inputs one form, with a shifted query even where nothing is shifted."""
    twice = cache(lambda turn: turn.repeat(1, 2))
    uniform = []
    for single in inputs:
        is_shifted = single.query_turns.shape != single.key_turn.shape
        if not is_shifted:
            single = single._replace(query_turns=twice(single.key_turn))
        uniform.append(single)
    return uniform


def _fits(inputs: Single) -> bool:
    return inputs.pages is None and type(inputs.key_storage) is Storage


def _layers(network: Network) -> nn.ModuleList:
    modules = network.twin.get_decoder().modules()
    lists = (module for module in modules if isinstance(module, nn.ModuleList))
    return next(layers for layers in lists if len(layers) == network.config.num_hidden_layers)
