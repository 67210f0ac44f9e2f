"""Runs the passes that streams ask for, together where it can. It accepts none of them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from explorer.core.cache import memory
from explorer.core.cache.columns import Arrivals
from explorer.core.forward import Checkpoint, Outcome, Run, forward
from explorer.core.model.guards import on_device
from explorer.core.plan import Needs, Past, Plan
from explorer.core.repeating import cut_after_repeating
from explorer.core.speed.runner import Runner
from explorer.core.speed.step import FixedStep
from explorer.core.tried import Pass
from explorer.policies.base import Repetition


@dataclass
class StepKeeper:
    """Keeps a stream's last `FixedStep` for its next, and with it any graph."""

    step: FixedStep | None = None


@dataclass(frozen=True, eq=False)
class Request:
    """A pass that one stream asks for."""

    runner: Runner
    past: Past
    tokens: Sequence[int | Tensor]  # only a step's token may lie on the device
    needs: Needs
    checkpoint: Checkpoint = None
    parents: list[int] | None = None  # if the tokens are a tree
    keeper: StepKeeper | None = None  # if the token is to take the fixed step
    plainly: bool = False  # a step leaves out the compiled code
    network: Run | None = None  # runs a chunk in place of the model
    to_come: int = 0  # about how many tokens the stream will still read, these included
    opens_feed: int = 0  # the length of the text that this chunk begins, if it begins one
    repetitions: Sequence[Repetition] | None = None  # if it ends a prompt that is to be repeated


def attempt(requests: Sequence[Request]) -> list[Pass]:
    """Run requests as one pass. All are steps or none is, and all are of one runner."""
    if len(requests) == 1:  # several are only packed if all that they will read fits
        memory.check_memory(requests[0].past.cache, requests[0].opens_feed)
    began = time.perf_counter()
    with on_device():
        is_step = requests[0].keeper is not None
        is_compiled = is_step and len(requests) == 1 and requests[0].runner.is_compiled
        outcomes = _step(requests) if is_step else _chunk(requests)
        passes = [
            Pass(len(request.past.tokens), outcome, request.parents, is_compiled=is_compiled)
            for request, outcome in zip(requests, outcomes, strict=True)
        ]
        tokens = sum(len(tried.tokens) for tried in passes)  # this waits for the device
    seconds = time.perf_counter() - began
    for tried in passes:
        tried.seconds = seconds * len(tried.tokens) / tokens
    return passes


def attempt_each(requests: Sequence[Request]) -> list[Pass | Exception]:
    """Run requests in as few passes as can be. One that fails gives its error instead."""
    packs: dict[object, list[Request]] = {}
    for request in requests:
        may_be_packed = request.runner.packs_streams and request.network is None
        kind = (request.runner, request.keeper is None) if may_be_packed else request
        packs.setdefault(kind, []).append(request)
    results: dict[Request, Pass | Exception] = {}
    for pack in packs.values():
        results |= zip(pack, _attempt_or_split(pack), strict=True)
    return [results[request] for request in requests]


def _attempt_or_split(requests: Sequence[Request]) -> Sequence[Pass | Exception]:
    """An attempt changes nothing, so after an error or a lack of memory each half can try again."""
    try:
        return attempt(requests)
    except Exception as error:
        if len(requests) == 1:
            return [error]
    half = len(requests) // 2
    return [*_attempt_or_split(requests[:half]), *_attempt_or_split(requests[half:])]


def _chunk(requests: Sequence[Request]) -> list[Outcome]:
    plans = []
    for request in requests:
        arrivals = Arrivals(len(request.past.tokens), torch.tensor(request.tokens), request.parents)
        plans.append(Plan(request.past, arrivals, request.needs))
    run = requests[0].runner.network.run
    outcomes = forward(requests[0].network or run, plans, _checkpoint(requests))
    return [
        outcome
        if request.repetitions is None
        else cut_after_repeating(outcome, request.repetitions, run, request.checkpoint)
        for request, outcome in zip(requests, outcomes, strict=True)
    ]


def _step(requests: Sequence[Request]) -> list[Outcome]:
    runner = requests[0].runner
    keeper = requests[0].keeper
    assert keeper is not None
    pasts = [request.past for request in requests]
    if keeper.step is None or keeper.step.layouts != [past.cache.layout for past in pasts]:
        keeper.step = None  # it would keep the old tensors alive while the new ones are made
        recorded = [request.needs.recorded for request in requests]
        keeper.step = FixedStep(runner.network.run, pasts, recorded)
    keeper.step.give([request.tokens[0] for request in requests], pasts)
    plainly = requests[0].plainly or len(requests) > 1  # compiled code is for one token
    return runner.step(keeper.step, _checkpoint(requests), plainly)


def _checkpoint(requests: Sequence[Request]) -> Checkpoint:
    checkpoints = [request.checkpoint for request in requests if request.checkpoint]

    def call_all() -> None:
        for checkpoint in checkpoints:
            checkpoint()

    return call_all if checkpoints else None
