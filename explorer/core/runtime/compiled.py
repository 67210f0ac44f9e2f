"""The one-token step under torch.compile. One layer is compiled, and all layers reuse its code."""

import copy
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from explorer.core.model.anatomy import Anatomy
from explorer.core.model.network import Network
from explorer.core.model.products import SummedLinear, speed_up
from explorer.core.model.rotary import Rotation
from explorer.core.runtime.attention import LayerInputs, LayerResult, SegmentInputs

Outputs = tuple[Tensor, Tensor, list[LayerResult]]

# "auto" compiles once plain steps have cost about as much as compiling will.
_PATIENCE_SECONDS = {"cpu": 60.0, "cuda": 5.0}
_SINK_SPAN = 32  # the step is compiled for caches longer than this, with no more sinks than this


# CUDA graphs belong to the thread that recorded them. This one starts when it is first used.
_GRAPH_THREAD = ThreadPoolExecutor(1, "sink-explorer-graphs")


def _through(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


class CompiledStep:
    """Runs the steps that it can, once it is ready, and leaves the rest to the plain network."""

    def __init__(self, hf_model: Any, anatomy: Anatomy, at_once: bool) -> None:
        self._hf_model, self._at_once = hf_model, at_once
        self._device = anatomy.layers[0].device
        self._network: Network | None = None
        self._plain_seconds = 0.0
        # Accelerate's hooks move weights between layers, which a compiled layer cannot follow.
        offloaded = any(hasattr(module, "_hf_hook") for module in hf_model.modules())
        self._settled = offloaded or self._device.type not in _PATIENCE_SECONDS

    @property
    def ready(self) -> bool:
        return self._network is not None

    def run(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        inputs: Sequence[LayerInputs],
        plain: Callable[[], Outputs],
    ) -> Outputs:
        if len(tokens) > 1 or not all(map(_fits, inputs)):
            return plain()
        if self._network:
            try:
                return self._step(self._network, tokens, positions, inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._give_up(error)
        began = time.perf_counter()
        outputs = plain()
        self._plain_seconds += time.perf_counter() - began
        if not self._settled and (
            self._at_once or self._plain_seconds > _PATIENCE_SECONDS[self._device.type]
        ):
            self._settled = True
            # Compiling rewinds torch's random generator, which a script may be drawing from. So
            # only other threads, such as the page's, leave it to the background.
            waits = self._at_once or threading.current_thread() is threading.main_thread()
            # Copies, because the stream goes on writing to its cache meanwhile.
            with torch.inference_mode():
                inputs = [each._replace(segments=(_copied(each.segments[0]),)) for each in inputs]
            work = partial(self._compile, tokens, positions, inputs, outputs[0])
            if waits:
                work()
            else:
                threading.Thread(target=work, name="sink-explorer-compile").start()
        return outputs

    def _compile(
        self,
        tokens: Sequence[int],
        positions: Sequence[int],
        inputs: Sequence[LayerInputs],
        logits: Tensor,
    ) -> None:
        try:
            network = Network(self._hf_model)
            settings: dict[str, Any] = {
                "options": {"triton.cudagraphs": self._device.type == "cuda"},
                "isolate_recompiles": True,  # each model has its own allowance
            }
            through = torch.compile(_through, fullgraph=True, dynamic=False, **settings)
            for layer in (*_layers(network), network.twin.get_output_embeddings()):
                speed_up(layer, SummedLinear)
                layer.forward = partial(through, layer)
            error = (self._step(network, tokens, positions, inputs)[0] - logits).norm()
            if not error <= 0.05 * (logits - logits.mean()).norm():
                raise RuntimeError("its logits differ from the plain step's")
            self._network = network
        except Exception as error:
            self._give_up(error)

    def _step(
        self,
        network: Network,
        tokens: Sequence[int],
        positions: Sequence[int],
        inputs: Sequence[LayerInputs],
    ) -> Outputs:
        # One form for every setting, so that moving a slider compiles nothing again.
        widen, twice = cache(_widened), cache(_with_sink_rotation)
        inputs = [
            each._replace(
                segments=(each.segments[0]._replace(is_sink=widen(each.segments[0].is_sink)),),
                query_rotations=twice(each.query_rotations),
            )
            for each in inputs
        ]
        for [(keys, values, _, bias, _)] in (each.segments for each in inputs):
            for tensor, axis in ((keys, 1), (values, 1), (bias, 3)):
                torch._dynamo.maybe_mark_dynamic(tensor, axis)
        if self._device.type == "cuda":
            return _GRAPH_THREAD.submit(_replay, network, tokens, positions, inputs).result()
        return network.run(tokens, positions, inputs)

    def _give_up(self, error: Exception) -> None:
        self._network = None
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        warnings.warn(f"The step is not compiled, so the plain one runs: {cause}", stacklevel=2)


@torch.inference_mode()
def _replay(
    network: Network, tokens: Sequence[int], positions: Sequence[int], inputs: Sequence[LayerInputs]
) -> Outputs:
    torch.compiler.cudagraph_mark_step_begin()
    logits, hidden, results = network.run(tokens, positions, inputs)
    # The next step, perhaps another stream's, overwrites a graph's outputs.
    return logits.clone(), hidden.clone(), copy.deepcopy(results)


def _fits(inputs: LayerInputs) -> bool:
    first = inputs.segments[0]
    alike = len(inputs.segments) == len(first.is_sink) == 1 and first.keys.is_floating_point()
    return alike and first.is_sink.shape[-1] <= _SINK_SPAN < first.keys.shape[1]


def _widened(is_sink: Tensor) -> Tensor:
    return nn.functional.pad(is_sink, (0, _SINK_SPAN - is_sink.shape[-1]))


def _with_sink_rotation(rotations: Rotation) -> Rotation:
    return rotations._replace(cos=rotations.cos[[0, -1]], sin=rotations.sin[[0, -1]])


def _copied(segment: SegmentInputs) -> SegmentInputs:
    return segment._replace(keys=segment.keys.clone(), values=segment.values.clone())


def _layers(network: Network) -> nn.ModuleList:
    lists = (module for module in network.twin.modules() if isinstance(module, nn.ModuleList))
    return next(layers for layers in lists if len(layers) == len(network.hooks))
