"""Runs eviction, shifted positions, scoring and masked fused attention against a plain computation.

It uses a model's devices, precision and kinds of layer, but random queries, keys and values. So it
needs no weights, and errors do not add up from layer to layer.
"""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from explorer.core.engine import Engine
from explorer.core.model.anatomy import Anatomy, Layer, UnsupportedModelError
from explorer.core.model.guards import is_exact
from explorer.policies import H2O, Sink

_SINKS, _WINDOW = 2, 4  # H2O keeps as many by score, and as many of the newest
_PASSES = (("fused", 9), ("fused", 4), ("weighed", 4), ("single", 1), ("single", 1))
_TOKENS = sum(count for _, count in _PASSES)
_CAP = 5.0  # on logits, in a model that has one
_NEAR_TIE = 0.02  # between two scores, after which either key may have gone


def check_cache(anatomy: Anatomy) -> str:
    """Say what was found, or raise UnsupportedModelError."""
    stand_in = _StandIn(anatomy)
    exact = is_exact(torch.empty(0, dtype=anatomy.dtype, device=anatomy.layers[0].device))
    limit, worst = 1e-4 if exact else 0.05, 0.0
    for policy in (Sink(_SINKS, _WINDOW), H2O(_SINKS, _WINDOW)):
        expected = torch.cat(
            [x.plainly(policy.rules.scorer is not None) for x in stand_in.layers], 1
        )
        engine, tokens = Engine(stand_in.model, policy), iter(range(_TOKENS))
        for form, count in _PASSES:
            own = [next(tokens) for _ in range(count)]
            passes = engine.read(own, attended=count * (form == "weighed"), logits=count)
            found = torch.cat([each.logits.cpu() for each in passes])
            is_known = ~expected[own].isnan()
            error = float((found - expected[own]).where(is_known, 0).abs().max())
            if not error <= limit:
                raise UnsupportedModelError(
                    f"it failed the self-check: under {policy.label}, {form} attention on "
                    f"{anatomy.layers[0].device} differs from a plain computation by {error:.2g}, "
                    f"where rounding would explain {limit:g}"
                )
            worst = max(worst, error)
    return f"eviction, shifts and scoring differ from a plain computation by {worst:.1e}"


class _RandomLayer:
    def __init__(self, anatomy: Anatomy, layer: Layer) -> None:
        self._anatomy, self._layer = anatomy, layer
        random = torch.Generator("cpu").manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=random, dtype=torch.float32, device="cpu")

        self._vectors = [
            draw(anatomy.heads, _TOKENS, layer.key_channels).to(anatomy.dtype),
            draw(layer.groups, _TOKENS, layer.key_channels).to(anatomy.dtype),
            draw(layer.groups, _TOKENS, layer.value_channels).to(anatomy.dtype),
        ]
        self._learned = draw(anatomy.heads) if layer.learned_sink else None
        self._scaling = layer.key_channels**-0.5

    def attend(self, attention: Any, tokens: Tensor) -> tuple[Tensor, Any]:
        device, cap = self._layer.device, _CAP if self._anatomy.caps_logits else None
        vectors = (each[:, tokens.cpu()].to(device) for each in self._vectors)
        learned = None if self._learned is None else self._learned.to(device)
        return attention.attend(*vectors, self._scaling, cap, learned)

    def plainly(self, scores: bool) -> Tensor:
        """[tokens, heads × channels] on the CPU. NaN where a near tie leaves that open."""
        layer, slopes = self._layer, self._anatomy.slopes
        queries, keys, values = (each.float() for each in self._vectors)
        groups = torch.arange(layer.groups, device="cpu")[:, None]
        held, sums, outputs = groups[:, :0], keys[:, :0, 0], []
        for token in range(_TOKENS):
            held = torch.cat([held, torch.full_like(groups, token)], 1)
            ids = held if scores else torch.arange(held.shape[1], device="cpu").expand_as(held)
            query = queries[:, token].view(layer.groups, -1, layer.key_channels)
            query = layer.rotary.rotation(ids[:, -1:]).apply(query) * self._scaling
            logits = query @ layer.rotary.rotation(ids).apply(keys[groups, held]).mT
            if self._anatomy.caps_logits:
                logits = (logits / _CAP).tanh() * _CAP
            if slopes:
                distances = (ids - ids[:, -1:])[:, None]
                logits += logits.new_tensor(slopes).view(layer.groups, -1, 1) * distances
            if self._learned is not None:
                logits = torch.cat([logits, self._learned.view(layer.groups, -1, 1)], -1)
            shares = logits.softmax(-1)[..., : held.shape[1]]
            sums = torch.cat([sums, torch.zeros_like(groups)], 1) + shares.mean(1)
            outputs.append(
                (shares @ values[groups, held] + 0 * sums.sum(1)[:, None, None]).flatten()
            )
            if held.shape[1] > _SINKS + _WINDOW:
                victims = torch.full_like(groups, _SINKS)
                if scores:
                    lowest, slots = sums[:, :-_WINDOW].topk(2, largest=False)
                    victims = slots[:, :1]
                    sums[lowest[:, 1] - lowest[:, 0] < _NEAR_TIE * lowest[:, 1]] = torch.nan
                stays = torch.arange(held.shape[1], device="cpu") != victims
                held, sums = (each[stays].view(layer.groups, -1) for each in (held, sums))
        return torch.stack(outputs)


class _StandIn:
    """A `model` with one layer of each kind, whose logits are all that those layers put out."""

    def __init__(self, anatomy: Anatomy) -> None:
        plain = {"number": 0, "native_window": None, "chunked": False, "borrows_from": None}
        kinds = dict.fromkeys(replace(layer, **plain) for layer in anatomy.layers)  # type: ignore[arg-type]
        own = replace(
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
        self.layers = [_RandomLayer(own, layer) for layer in own.layers]
        runner = SimpleNamespace(
            anatomy=own,
            network=self,
            is_compiled=False,
            step=lambda fixed, index, *_: fixed.compute(index),
        )
        self.model: Any = SimpleNamespace(
            runner=runner,
            config=SimpleNamespace(vocab_size=_TOKENS),
            refresh=lambda: None,
            calibration=lambda _: (),
        )

    def run(self, given: Tensor, attentions: list[Any], *_: Any) -> tuple[Any, ...]:
        pairs = zip(self.layers, attentions, strict=True)
        outputs, results = zip(*(x.attend(each, given[0]) for x, each in pairs), strict=True)
        joined = torch.cat([each.flatten(1).float().to(given.device) for each in outputs], 1)
        return joined, joined, list(results)
