"""Runs eviction, shifted positions, scoring and masked fused attention against a plain computation.

It uses a model's devices, precision and kinds of layer, but random queries, keys and values. So it
needs no weights, and errors do not add up from layer to layer.
"""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from explorer.core.engine import Engine
from explorer.core.model.anatomy import Anatomy, Layer, UnsupportedModelError
from explorer.core.model.guards import is_exact
from explorer.policies import H2O, Policy, Sink, Window

_SINKS = 2
_WINDOW = 4  # H2O keeps so many of the newest keys, and `_SINKS` more by their score
# Under Window, the first two passes are plainly causal, and the third needs a mask.
_PASSES = (("fused", 3), ("fused", 3), ("fused", 7), ("weighed", 4), ("single", 1), ("single", 1))
_TOKENS = sum(count for _, count in _PASSES)
_CAP = 5.0  # on logits, in a model that has one
_NEAR_TIE = 0.02  # between two scores, after which either key may have gone


class _Case(NamedTuple):
    policy: Policy
    victim: int | None  # which of the held keys goes, oldest first; None is the lowest in score


_CASES = (
    _Case(Window(_SINKS + _WINDOW), victim=0),
    _Case(Sink(_SINKS, _WINDOW), victim=_SINKS),
    _Case(H2O(_SINKS, _WINDOW), victim=None),
)


def check_cache(anatomy: Anatomy) -> str:
    """Run each case, and return a line on the result or raise UnsupportedModelError."""
    stand_in = _StandIn(anatomy)
    exact = is_exact(torch.empty(0, dtype=anatomy.dtype, device=anatomy.layers[0].device))
    limit = 1e-4 if exact else 0.05
    worst = 0.0
    for policy, victim in _CASES:
        expected = torch.cat([layer.plainly(victim) for layer in stand_in.layers], 1)
        engine = Engine(stand_in.model, policy)
        tokens = iter(range(_TOKENS))
        for form, count in _PASSES:
            part = [next(tokens) for _ in range(count)]
            passes = engine.read(part, attended=count if form == "weighed" else 0, logits=count)
            found = torch.cat([each.logits.cpu() for each in passes])
            is_known = ~expected[part].isnan()
            error = float((found - expected[part]).where(is_known, 0).abs().max())
            if not error <= limit:
                raise UnsupportedModelError(
                    f"it failed the self-check: under {policy.label}, {form} attention on "
                    f"{anatomy.layers[0].device} differs from a plain computation by {error:.2g}, "
                    f"where rounding would explain {limit:g}"
                )
            worst = max(worst, error)
    return f"eviction, shifts and scoring differ from a plain computation by {worst:.1e}"


class _RandomLayer:
    """One layer with random queries, keys and values for each token of the check."""

    def __init__(self, anatomy: Anatomy, layer: Layer) -> None:
        self._anatomy = anatomy
        self._layer = layer
        random = torch.Generator("cpu").manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")

        self._queries = draw(anatomy.heads, _TOKENS, layer.key_channels).to(anatomy.dtype)
        self._keys = draw(layer.groups, _TOKENS, layer.key_channels).to(anatomy.dtype)
        self._values = draw(layer.groups, _TOKENS, layer.value_channels).to(anatomy.dtype)
        self._learned = draw(anatomy.heads) if layer.learned_sink else None
        self._scaling = layer.key_channels**-0.5

    def attend(self, attention: Any, tokens: Tensor) -> tuple[Tensor, Any]:
        device = self._layer.device
        cap = _CAP if self._anatomy.caps_logits else None
        vectors = (
            each[:, tokens.cpu()].to(device) for each in (self._queries, self._keys, self._values)
        )
        learned = None if self._learned is None else self._learned.to(device)
        return attention.attend(*vectors, self._scaling, cap, learned)

    def plainly(self, victim: int | None) -> Tensor:
        """Return the outputs [tokens, heads × channels] on the CPU, with NaN after a near tie."""
        values = self._values.float()
        groups = torch.arange(self._layer.groups, device="cpu")[:, None]
        held = groups[:, :0]
        sums = values[:, :0, 0]
        had_near_tie = torch.zeros_like(groups, dtype=torch.bool)
        outputs = []
        for token in range(_TOKENS):
            held = torch.cat([held, torch.full_like(groups, token)], 1)
            in_order = torch.arange(held.shape[1], device="cpu").expand_as(held)
            shares = self._attention(token, held, held if victim is None else in_order)
            sums = torch.cat([sums, torch.zeros_like(groups)], 1) + shares.mean(1)
            output = shares @ values[groups, held]
            outputs.append(output.masked_fill(had_near_tie[:, :, None], torch.nan).flatten())
            if held.shape[1] <= _SINKS + _WINDOW:
                continue
            if victim is None:
                two_lowest = sums[:, :-_WINDOW].topk(2, largest=False)
                lowest, runner_up = two_lowest.values.split(1, 1)
                had_near_tie |= runner_up - lowest < _NEAR_TIE * runner_up
                stays = in_order != two_lowest.indices[:, :1]
            else:
                stays = in_order != victim
            held = held[stays].view(len(groups), -1)
            sums = sums[stays].view(len(groups), -1)
        return torch.stack(outputs)

    def _attention(self, token: int, held: Tensor, ids: Tensor) -> Tensor:
        """Return [groups, heads of a group, keys]. `held` [groups, keys] are seen at `ids`."""
        layer = self._layer
        query = self._queries[:, token].float().view(layer.groups, -1, layer.key_channels)
        query = layer.rotary.rotation(ids[:, -1:]).apply(query) * self._scaling
        keys = self._keys.float().take_along_dim(held[:, :, None], 1)
        logits = query @ layer.rotary.rotation(ids).apply(keys).mT
        if self._anatomy.caps_logits:
            logits = (logits / _CAP).tanh() * _CAP
        if self._anatomy.slopes:
            slopes = logits.new_tensor(self._anatomy.slopes).view(layer.groups, -1, 1)
            logits += slopes * (ids - ids[:, -1:])[:, None]
        if self._learned is not None:
            logits = torch.cat([logits, self._learned.view(layer.groups, -1, 1)], -1)
        return logits.softmax(-1)[..., : held.shape[1]]


class _StandIn:
    """A `model` with one layer of each kind, whose logits are all that those layers put out."""

    def __init__(self, anatomy: Anatomy) -> None:
        plain = {"number": 0, "native_window": None, "chunked": False, "borrows_from": None}
        kinds = dict.fromkeys(replace(layer, **plain) for layer in anatomy.layers)  # type: ignore[arg-type]
        reduced = replace(
            anatomy,
            layers=tuple(replace(layer, number=at) for at, layer in enumerate(kinds)),
            learned_positions=False,
            scales_queries_by=None,
            state_bytes=0,
            reads_singly=False,
            trained_length=None,
            most_positions=None,
            most_keys=None,
        )
        self.layers = [_RandomLayer(reduced, layer) for layer in reduced.layers]
        runner = SimpleNamespace(
            anatomy=reduced,
            network=self,
            is_compiled=False,
            step=lambda fixed, *_: fixed.compute(),
        )
        self.model: Any = SimpleNamespace(
            runner=runner,
            config=SimpleNamespace(vocab_size=_TOKENS),
            refresh=lambda: None,
            calibration=lambda _: (),
        )

    def run(self, given: Tensor, attentions: list[Any], *_: Any) -> tuple[Any, ...]:
        """Stand in for `Network.run`."""
        outputs = []
        results = []
        for layer, attention in zip(self.layers, attentions, strict=True):
            output, result = layer.attend(attention, tokens=given[0])
            outputs.append(output.flatten(1).float().to(given.device))
            results.append(result)
        joined = torch.cat(outputs, 1)
        return joined, joined, results
