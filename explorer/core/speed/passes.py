"""The ways in which one model's passes run: plainly, compiled, or as a graph."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from explorer.core.attention.single import LoneInputs, LoneResult
from explorer.core.model.anatomy import Anatomy
from explorer.core.model.carrier import Carrier
from explorer.core.model.changes import has_users_hooks, has_users_modules
from explorer.core.model.examine import examine
from explorer.core.model.guards import warn_of_plain_step
from explorer.core.model.network import Network
from explorer.core.speed import graphs
from explorer.core.speed.compiled import CompiledStep
from explorer.core.speed.step import Checkpoint, FixedStep, StepOutput


class Passes:
    """Of the model as it was when they were made."""

    def __init__(self, hf_model: Any, anatomy: Anatomy | None = None) -> None:
        """Without an `anatomy`, the model is examined."""
        self.network = Network(hf_model)
        self.anatomy = anatomy or examine(self.network)
        self.network.attend_in(self.anatomy)
        self.compiled: CompiledStep | None = None
        self.graphs: graphs.Graphs | None = None

    def speed_up(self, hf_model: Any, at_once: bool) -> None:
        devices = {layer.device for layer in self.anatomy.layers}
        kind, obstacle = self.anatomy.layers[0].device.type, ""
        if len(devices) > 1 or any(hasattr(module, "_hf_hook") for module in hf_model.modules()):
            obstacle = "Accelerate moves the model's weights or inputs between devices"
        elif has_users_hooks(hf_model):
            obstacle = "the model has hooks, which must run at every step"
        elif kind in graphs.CAPTURES and has_users_modules(hf_model):
            obstacle = "the model has modules of your own, whose Python a graph would skip"
        elif kind in graphs.CAPTURES:
            self.graphs = graphs.Graphs(graphs.CAPTURES[kind], list(hf_model.parameters()))
        elif self.anatomy.state_bytes:
            obstacle = "the model has recurrent layers"
        elif kind == "cpu":
            self.compiled = CompiledStep(hf_model, self.anatomy, self.network, at_once)
        if obstacle and at_once:
            warn_of_plain_step("not compiled", ValueError(obstacle))

    def step(self, fixed: FixedStep, index: int, checkpoint: Checkpoint) -> StepOutput:
        if self.graphs is None:
            return fixed.compute(index, checkpoint)
        return self.graphs.run(fixed, index, checkpoint)

    def lone(
        self,
        ids: Tensor,
        inputs: Sequence[LoneInputs],
        checkpoint: Checkpoint,
        state: Carrier | None,
    ) -> tuple[Tensor, Tensor, list[LoneResult]]:
        """The network's part of a step."""
        if self.compiled:
            return self.compiled.run(ids, inputs, checkpoint)
        return self.network.run(ids, inputs, checkpoint, None, state)
