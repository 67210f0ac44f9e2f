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

GRAPHS_ONLY = "graphs"  # beside "auto", True and False: replay graphs on CUDA, but compile nothing


class Runner:
    """Runs the passes of a model, as the model was when this runner was made."""

    def __init__(self, hf_model: Any, anatomy: Anatomy | None = None) -> None:
        """Without an `anatomy`, the model is examined."""
        self.network = Network(hf_model)
        self.anatomy = anatomy or examine(self.network)
        self.network.attend_in(self.anatomy)
        self.compiled: CompiledStep | None = None
        self.graphs: graphs.Graphs | None = None
        # Recurrent layers follow one text, and a user's code may well expect to be given one.
        has_users_code = has_users_hooks(hf_model) or has_users_modules(hf_model)
        self.packs_streams = not (self.anatomy.state_bytes or has_users_code)

    def speed_up(self, hf_model: Any, mode: bool | str) -> None:
        """Set up graphs or a compiled step, if the model allows. `mode` is its `compile`."""
        device = self.anatomy.layers[0].device.type
        obstacle = _obstacle(hf_model, self.anatomy)
        if not obstacle and device in graphs.CAPTURES:
            self.graphs = graphs.Graphs(graphs.CAPTURES[device], list(hf_model.parameters()))
            return
        if not obstacle and self.anatomy.state_bytes:
            obstacle = "the model has recurrent layers"
        if obstacle and mode is True:
            warn_of_plain_step("not compiled", ValueError(obstacle))
        if not obstacle and device == "cpu" and mode != GRAPHS_ONLY:
            self.compiled = CompiledStep(hf_model, self.anatomy, self.network, mode is True)

    @property
    def is_compiled(self) -> bool:
        return bool(self.compiled and self.compiled.ready)

    def step(self, fixed: FixedStep, checkpoint: Checkpoint, plainly: bool) -> list[Outcome]:
        """Run a step. `plainly` leaves out the compiled code, which rounds differently."""
        fixed.run = self.network.run if plainly or not self.compiled else self.compiled.run
        if self.graphs is None:
            return fixed.compute(checkpoint=checkpoint)
        return self.graphs.run(fixed, checkpoint)


def _obstacle(hf_model: Any, anatomy: Anatomy) -> str:
    """Return why the model's Python must run at every step, or "" if it need not."""
    devices = {layer.device for layer in anatomy.layers}
    if len(devices) > 1 or any(hasattr(module, "_hf_hook") for module in hf_model.modules()):
        return "Accelerate moves the model's weights or inputs between devices"
    if has_users_hooks(hf_model):
        return "the model has hooks, which must run at every step"
    if has_users_modules(hf_model):
        return "the model has modules of your own, whose Python must run at every step"
    if any(type(module).__name__ == "Linear8bitLt" for module in hf_model.modules()):
        return "bitsandbytes' 8-bit layers read values on the host"
    return ""
