"""The ways in which one model's passes run: plainly, compiled, or as a graph."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from explorer.core.model.anatomy import Anatomy
from explorer.core.model.network import Network
from explorer.core.runtime import graphs
from explorer.core.runtime.compiled import CompiledStep
from explorer.core.runtime.lone import LoneInputs, LoneResult
from explorer.core.runtime.step import Checkpoint, FixedStep, Outcome


class Passes:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.compiled: CompiledStep | None = None
        self.graphs: graphs.Graphs | None = None

    def speed_up(self, hf_model: Any, anatomy: Anatomy, at_once: bool) -> None:
        # Accelerate's hooks move weights and inputs between devices, which neither can follow.
        devices = {layer.device for layer in anatomy.layers}
        if len(devices) > 1 or any(hasattr(module, "_hf_hook") for module in hf_model.modules()):
            return
        if (kind := devices.pop().type) in graphs.CAPTURES:
            self.graphs = graphs.Graphs(graphs.CAPTURES[kind], list(hf_model.parameters()))
        elif kind == "cpu":
            self.compiled = CompiledStep(hf_model, self.network, at_once)

    def step(self, fixed: FixedStep, index: int, checkpoint: Checkpoint) -> Outcome:
        if self.graphs is None:
            return fixed.compute(index, checkpoint)
        return self.graphs.run(fixed, index, checkpoint)

    def lone(
        self, ids: Tensor, inputs: Sequence[LoneInputs], checkpoint: Checkpoint
    ) -> tuple[Tensor, Tensor, list[LoneResult]]:
        """The network's part of a step."""
        return (self.compiled or self.network).run(ids, inputs, checkpoint)
