"""The lone token's pass under torch.compile, on the CPU. All layers reuse one layer's code.

Compiling changes how every module of the process is called, so it happens inside a step, while
all other steps wait for their turn.
"""

import threading
import time
from collections.abc import Sequence
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from explorer.core.attention.single import LoneInputs, LoneResult
from explorer.core.model.anatomy import Anatomy
from explorer.core.model.guards import warn_of_plain_step
from explorer.core.model.network import Network
from explorer.core.model.products import SummedLinear, speed_up
from explorer.core.speed.step import Checkpoint

_Outputs = tuple[Tensor, Tensor, list[LoneResult]]
_PATIENCE_SECONDS = 60.0  # "auto" compiles once plain steps have cost more than compiling will


def _through(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


class CompiledStep:
    """Runs the steps that it can, once it is ready, and leaves the rest to the plain network."""

    def __init__(self, hf_model: Any, anatomy: Anatomy, plain: Network, at_once: bool) -> None:
        self._hf_model, self._anatomy = hf_model, anatomy
        self._plain, self._at_once = plain, at_once
        self._network: Network | None = None
        self._plain_seconds, self._settled = 0.0, False

    @property
    def ready(self) -> bool:
        return self._network is not None

    def run(self, ids: Tensor, inputs: Sequence[LoneInputs], checkpoint: Checkpoint) -> _Outputs:
        fits = all(map(_fits, inputs))
        if fits and self._network:
            try:
                return _step(self._network, ids, inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._give_up(error)
        began = time.perf_counter()
        outputs = self._plain.run(ids, inputs, checkpoint)
        # Other threads than the main one serve a page, which must not stand still.
        may_wait = threading.current_thread() is threading.main_thread()
        self._plain_seconds += fits * may_wait * (time.perf_counter() - began)
        due = self._at_once or (may_wait and self._plain_seconds > _PATIENCE_SECONDS)
        if fits and due and not self._settled:
            self._settled = True
            try:
                self._network = self._compile(ids, inputs, outputs[0])
            except Exception as error:
                self._give_up(error)
        return outputs

    def _compile(self, ids: Tensor, inputs: Sequence[LoneInputs], logits: Tensor) -> Network:
        network = Network(self._hf_model)
        network.attend_in(self._anatomy)
        # PyTorch allows a function's code only a few compilations, so each model gets its own.
        own = FunctionType(_through.__code__.replace(), globals())
        through = torch.compile(own, fullgraph=True, dynamic=False)
        for layer in (*_layers(network), network.twin.get_output_embeddings()):
            speed_up(layer, SummedLinear)
            layer.forward = partial(through, layer)
        error = (_step(network, ids, inputs)[0] - logits).norm()
        if not error <= 0.05 * (logits - logits.mean()).norm():
            raise RuntimeError("its logits differ from the plain step's")
        return network

    def _give_up(self, error: Exception) -> None:
        self._network = None
        warn_of_plain_step("not compiled", error)


def _step(network: Network, ids: Tensor, inputs: Sequence[LoneInputs]) -> _Outputs:
    # One form for every setting, so that another policy or size compiles nothing again.
    twice = cache(lambda turn: turn.repeat(1, 2))
    inputs = [
        each._replace(query_turns=twice(each.key_turn))
        if each.query_turns.shape == each.key_turn.shape
        else each
        for each in inputs
    ]
    for [(keys, values, _, is_sink, bias, _)] in (each.segments for each in inputs):
        for tensor, axis in ((keys, 1), (values, 1), (is_sink, 2), (bias, 2)):
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return network.run(ids, inputs)


def _fits(inputs: LoneInputs) -> bool:
    keys = inputs.segments[0].keys
    return len(inputs.segments) == 1 and keys.is_floating_point() and keys.is_contiguous()


def _layers(network: Network) -> nn.ModuleList:
    modules = network.twin.get_decoder().modules()
    lists = (module for module in modules if isinstance(module, nn.ModuleList))
    return next(layers for layers in lists if len(layers) == network.config.num_hidden_layers)
