"""The ways in which one model's passes run: plainly, compiled, or as a graph."""

from typing import Any

from explorer.core.forward import Checkpoint, Outcome
from explorer.core.model.anatomy import Anatomy
from explorer.core.model.changes import has_users_hooks, has_users_modules
from explorer.core.model.examine import examine
from explorer.core.model.guards import warn_of_plain_step
from explorer.core.model.network import Network
from explorer.core.speed import graphs
from explorer.core.speed.compiled import CompiledStep
from explorer.core.speed.step import FixedStep


class Runner:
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
        elif has_users_modules(hf_model):
            obstacle = "the model has modules of your own, whose Python must run at every step"
        elif any(type(module).__name__ == "Linear8bitLt" for module in hf_model.modules()):
            obstacle = "bitsandbytes' 8-bit layers read values on the host"
        elif kind in graphs.CAPTURES:
            self.graphs = graphs.Graphs(graphs.CAPTURES[kind], list(hf_model.parameters()))
        elif self.anatomy.state_bytes:
            obstacle = "the model has recurrent layers"
        elif kind == "cpu":
            self.compiled = CompiledStep(hf_model, self.anatomy, self.network, at_once)
        if obstacle and at_once:
            warn_of_plain_step("not compiled", ValueError(obstacle))

    @property
    def is_compiled(self) -> bool:
        return bool(self.compiled and self.compiled.ready)

    def step(self, fixed: FixedStep, index: int, checkpoint: Checkpoint, plainly: bool) -> Outcome:
        """`plainly` leaves out the compiled code, which rounds differently."""
        fixed.run = (self.network if plainly or not self.compiled else self.compiled).run
        if self.graphs is None:
            return fixed.compute(index, checkpoint)
        return self.graphs.run(fixed, index, checkpoint)
