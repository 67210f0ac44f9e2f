"""One token through the model and the cache, wholly on the device.

A token and its index are copied in, and one report is copied out. In between nothing depends on
the host, and all buffers keep their shapes and addresses, so that a GPU can replay it as one graph.
Until it is accepted, a step has written only to places that are free.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from explorer.core.attention.single import LoneInputs, LoneResult, LoneSegment
from explorer.core.cache.bundle import Bundle, Contents, Placement
from explorer.core.cache.cache import Cache
from explorer.core.model.anatomy import Anatomy
from explorer.core.model.carrier import Carrier
from explorer.core.model.rotary import Rotary
from explorer.core.recording.token_numbers import token_numbers
from explorer.core.recording.transfer import Transfer
from explorer.policies import Policy
from explorer.policies.base import STAND_IN_SINKS

Checkpoint = Callable[[], None] | None


class RunToken(Protocol):
    def __call__(
        self,
        ids: Tensor,
        inputs: Sequence[LoneInputs],
        checkpoint: Checkpoint,
        state: Carrier | None,
    ) -> tuple[Tensor, Tensor, list[LoneResult]]: ...


class StepOutput(NamedTuple):
    """On the device. A graph's next replay overwrites it."""

    report: Transfer  # a bundle's arrays are named (its number, name)
    logits: Tensor  # [1, vocabulary]
    states: Tensor  # [1, width]
    after: list[Contents]  # per bundle
    state: Carrier | None  # a hybrid's


class FixedStep:
    """It serves one cache, for as long as that keeps its `bundles`."""

    def __init__(
        self,
        run: RunToken,
        anatomy: Anatomy,
        policy: Policy,
        kv: Cache,
        logits: Tensor,
        recording: bool,
    ) -> None:
        """`logits` are any that the model has given."""
        self._run, self._anatomy, self._recording = run, anatomy, recording
        self._rule, self._scorer = policy.unwrapped, policy.scoring_policy
        self.bundles, self._layers, self._state = kv.bundles, kv.layers, kv.state
        self.device = anatomy.layers[0].device
        self._given = torch.zeros(2, dtype=torch.long, device=self.device)  # token and index
        self._before = torch.empty_like(logits)  # the logits that predicted the token
        self._slopes = [_slopes(anatomy, bundle) for bundle in self.bundles]
        # A graph repeats kernels, and would miss a counter, a global or `random` in a user's code.
        self.may_be_captured = not _runs_users_code(self._rule)

    @property
    def is_steady(self) -> bool:
        return all(bundle.is_steady for bundle in self.bundles)

    def give(self, token: int | Tensor, index: int, logits: Tensor) -> None:
        """A token that lies on the device stays there."""
        chosen_there = isinstance(token, Tensor)
        self._given.copy_(torch.tensor([0 if chosen_there else token, index]))
        if chosen_there:
            self._given[0] = token
        if self._recording:
            self._before.copy_(logits)

    def compute(self, index: int | None = None, checkpoint: Checkpoint = None) -> StepOutput:
        """Scorers are shown `index`. Without it they get a tensor, which a graph can follow."""
        chosen, now = self._given.split(1)
        token = chosen.clamp(min=0)
        placed = [Placement(each, now.to(each.table.origins.device)) for each in self.bundles]
        sinks = self._rule.sink_count or STAND_IN_SINKS
        is_sink = [each.bundle.by_head((each.origins < sinks) & each.filled) for each in placed]
        ask, rule = self.bundles[0].table.ask, self._rule
        arrival = ask(rule.arrival, now).long()
        own = ask(rule.position_ids, now, now).long()
        ids = torch.stack([token, self._anatomy.told_positions(arrival, own)])
        positions = [arrival, own] if rule.sink_count else [arrival]
        inputs = self._layer_inputs(placed, is_sink, torch.cat(positions))
        state = None if self._state is None else self._state.copy()
        logits, states, results = self._run(ids, inputs, checkpoint, state)

        report: dict[Any, Tensor] = {"token": chosen, "broken": logits.isnan().any(1)}
        if self._recording:
            report |= token_numbers(token, logits, self._before, results, self._layers)
        shown, after = now[0] if index is None else index, []
        for number, each in enumerate(placed):
            contents, arrays = self._settle(each, is_sink[number], shown, results)
            report |= {(number, name): array for name, array in arrays.items()}
            after.append(contents)
        return StepOutput(Transfer.of(report, logits.device), logits, states, after, state)

    def _layer_inputs(
        self, placed: list[Placement], is_sink: list[Tensor], positions: Tensor
    ) -> list[LoneInputs]:
        segments = {}
        for each, sinks, slopes in zip(placed, is_sink, self._slopes, strict=True):
            bundle = each.bundle
            by_head = bundle.by_head(each.free), sinks[:, None], _bias(each, slopes)
            parts = zip(*(part.split(bundle.sizes) for part in by_head), strict=True)
            for member, counting, (free, *masks) in zip(
                bundle.members, bundle.counting, parts, strict=True
            ):
                segment = member.segment
                segments[member.row, member.part] = LoneSegment(
                    *segment.stored(), (counting, free), masks[0], masks[1], segment.picks
                )
        turns = cache(partial(_turns, positions))
        return [
            LoneInputs(
                tuple(segments[row, part] for part in range(len(kv.segments))),
                kv.key_storage,
                kv.value_storage,
                *turns(kv.layer.rotary, kv.layer.device),
            )
            for row, kv in enumerate(self._layers)
        ]

    def _settle(
        self, placed: Placement, is_sink: Tensor, index: int | Tensor, results: list[LoneResult]
    ) -> tuple[Contents, dict[str, Tensor]]:
        """What a bundle would hold after the token, and its part of the report."""
        bundle, arrays, scores = placed.bundle, {}, None
        logits = cache(partial(_stacked_logits, bundle, results))
        shares = cache(lambda: logits().softmax(-1))
        if self._scorer and bundle.table.scores is not None:
            queries = [result.queries for result in results]
            scores, stays = placed.scored(self._scorer, index, queries, shares)
            arrays["failed"] = scores.isnan().any(1)
        else:
            stays = placed.lasting()
        contents, arrays["held"] = placed.after(stays, scores)
        if self._recording:
            order = bundle.by_head(placed.order)[:, None].expand(-1, logits().shape[1], -1)
            span = min(self._rule.sink_count or STAND_IN_SINKS, is_sink.shape[1])
            arrays |= {
                "logits": logits().gather(2, order),
                "top_logit": logits().amax(-1),
                "top_share": shares().amax(-1),
                # Tokens take the first free place, so the sinks lie in the first places.
                "sink_mass": (shares()[..., :span] * is_sink[:, None, :span]).sum(-1),
                "origins": placed.listed,
            }
            if scores is not None:
                arrays |= {"scores": scores, "stays": stays}
        return contents, arrays


def _runs_users_code(rule: Policy) -> bool:
    """Return whether a step calls a user's method. A prompt's scorer has finished by then."""
    asked = ("sees", "arrival", "position_ids", "distances")
    inherited = all(getattr(type(rule), name) is getattr(Policy, name) for name in asked)
    return not (rule.is_built_in() or (rule.cuts_prompt and inherited))


def _stacked_logits(bundle: Bundle, results: list[LoneResult]) -> Tensor:
    return torch.cat([results[each.row].logits[each.part] for each in bundle.members])


def _turns(positions: Tensor, rotary: Rotary, device: torch.device) -> tuple[Tensor, Tensor]:
    matrices = rotary.rotation(positions.to(device)[:, None]).matrices().unbind()
    return matrices[0], torch.cat(matrices, 1)


def _slopes(anatomy: Anatomy, bundle: Bundle) -> Tensor | None:
    """ALiBi's, as [the bundle's groups, heads of a group, 1]."""
    if not anatomy.slopes:
        return None
    by_group = torch.tensor(anatomy.slopes, dtype=torch.float32).view(anatomy.groups, -1, 1)
    return by_group[np.array(bundle.heads) % anatomy.groups].to(bundle.table.origins.device)


def _bias(placed: Placement, slopes: Tensor | None) -> Tensor:
    table, by_head = placed.table, placed.bundle.by_head
    if slopes is None:
        return by_head(torch.where(placed.filled, 0.0, -torch.inf).float())[:, None]
    index, ids = placed.index[:, None], partial(table.ask, table.rule.position_ids)
    behind = by_head(ids(index, placed.origins) - ids(index, index))[:, None]
    return (slopes * behind).where(by_head(placed.filled)[:, None], -torch.inf)
