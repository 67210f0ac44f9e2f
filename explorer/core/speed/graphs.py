"""Replays a step as one CUDA graph, once a check has shown that it gives the same."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from explorer.core.forward import Checkpoint, Outcome
from explorer.core.model.guards import warn_of_plain_step
from explorer.core.speed.agreement import agree
from explorer.core.speed.rehearsal import Rehearsal
from explorer.core.speed.step import FixedStep

MOST_GRAPHS = 8  # per model
_PATIENCE = 4  # steps before a capture, which costs about as much as they did
_IDLE = 256  # steps of other streams, after which a graph gives way to a new one


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a device's one CUDA stream for captures. cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


def _capture_cuda(step: FixedStep) -> Callable[[], list[Outcome]]:
    graph = torch.cuda.CUDAGraph()
    side = _side_stream(step.device)
    collecting = gc.isenabled()
    side.wait_stream(torch.cuda.current_stream(step.device))
    # The stream is set here too, because `graph` does not set it back if a capture fails.
    with torch.cuda.device(step.device), torch.cuda.stream(side):
        try:
            with Rehearsal():  # which also warms the stream up
                step.compute(for_graph=True)
        finally:
            side.synchronize()
        gc.disable()  # freeing another graph would spoil the capture
        try:
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                outcomes = step.compute(for_graph=True)
        finally:
            if collecting:
                gc.enable()

    def replay() -> list[Outcome]:
        graph.replay()
        return outcomes

    return replay


# What is returned must not refer to the step, which would keep it alive.
Capture = Callable[[FixedStep], Callable[[], list[Outcome]]]
CAPTURES: dict[str, Capture] = {"cuda": _capture_cuda}


@dataclass
class _State:
    steps: int = 0  # plain ones, with steady shapes
    used: int = 0  # the model's count of steps, at this one's last
    replay: Callable[[], list[Outcome]] | None = None
    is_checked: bool = False


class Graphs:
    """The graphs of one model. Each holds the addresses of its caches, and goes when they do."""

    def __init__(self, capture: Capture, weights: list[Tensor]) -> None:
        self._capture = capture
        self._weights = weights
        self._steps = 0
        self._addresses: list[int] = []
        self._is_hopeless = False
        self._states: WeakKeyDictionary[FixedStep, _State] = WeakKeyDictionary()

    def __len__(self) -> int:
        return sum(state.replay is not None for state in self._states.values())

    def run(self, step: FixedStep, checkpoint: Checkpoint) -> list[Outcome]:
        if (addresses := [weight.data_ptr() for weight in self._weights]) != self._addresses:
            self._states.clear()  # or the graphs would read memory that has been freed
            self._addresses = addresses
        state = self._states.setdefault(step, _State())
        self._steps += 1
        state.used = self._steps
        if not step.is_steady:
            return step.compute(checkpoint=checkpoint)
        if state.replay is None:
            outcomes = step.compute(checkpoint=checkpoint)
            state.steps += 1
            is_due = state.steps >= _PATIENCE and step.may_be_captured and not self._is_hopeless
            if is_due and self._make_room():
                try:
                    state.replay = self._capture(step)
                    state.is_checked = False
                except Exception as error:
                    self._give_up(step, error)
            return outcomes

        if checkpoint:
            checkpoint()
        try:
            outcomes = state.replay()
        except Exception as error:
            self._give_up(step, error)
            return step.compute(checkpoint=checkpoint)
        if state.is_checked:
            return outcomes
        # The token and the index differ from the capture's, so neither can have been baked in.
        plain = step.compute(checkpoint=checkpoint)
        if not all(map(agree, outcomes, plain)):
            self._give_up(step, ValueError("its first replay differs from the plain step"))
        state.is_checked = True
        return plain

    def _make_room(self) -> bool:
        for step in [step for step in self._states if step.is_outdated]:
            del self._states[step]
        holders = [state for state in self._states.values() if state.replay]
        if len(holders) < MOST_GRAPHS:
            return True
        idlest = min(holders, key=lambda state: state.used)
        if self._steps - idlest.used < _IDLE:
            return False  # or streams that take turns would capture without end
        idlest.replay = None
        idlest.steps = 0
        return True

    def _give_up(self, step: FixedStep, error: Exception) -> None:
        """Stop capturing. Only built-in policies are captured, so the model would fail again."""
        step.may_be_captured = False
        self._states[step].replay = None
        self._is_hopeless |= not isinstance(error, torch.OutOfMemoryError)
        warn_of_plain_step("no CUDA graph", error)
