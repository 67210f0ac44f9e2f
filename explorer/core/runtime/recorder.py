"""Turns accepted tokens of a pass into a trace's records."""

import math

import numpy as np
import torch
from torch import Tensor

from explorer.core.runtime.engine import Engine
from explorer.core.runtime.forward import Pass
from explorer.record.parts import EMPTY, LIKELIEST, Detail


def to_host(parts: dict[str, list[Tensor]]) -> dict[str, np.ndarray]:
    """Stack each list of like tensors as float32, with a single copy from the device for all."""
    device = next(iter(parts.values()))[0].device
    shapes = {name: (len(part), *part[0].shape) for name, part in parts.items()}
    sizes = [math.prod(shape) for shape in shapes.values()]
    # numpy asks for huge pages, which fill much faster.
    host = torch.from_numpy(np.empty(sum(sizes), np.float32))
    staged = host if device.type == "cpu" else torch.empty_like(host, device=device)
    for (name, part), piece in zip(parts.items(), staged.split(sizes), strict=True):
        torch.stack(_on(device, part), out=piece.view(shapes[name]))
    pieces = zip(shapes.items(), host.copy_(staged).split(sizes), strict=True)
    return {name: piece.view(shape).numpy() for (name, shape), piece in pieces}


def _on(device: torch.device, tensors: list[Tensor]) -> list[Tensor]:
    return [tensor if tensor.device == device else tensor.to(device) for tensor in tensors]


@torch.inference_mode()
def record(
    engine: Engine, tried: Pass, rows: slice, figure_type: np.dtype
) -> tuple[np.ndarray, dict[int, Detail]]:
    """The figures and the details of `rows`. Call it before they enter the cache."""
    first = tried.layout.first_recorded
    detailed = slice(max(rows.start - first, 0), rows.stop - first)
    tokens, logits = tried.tokens[rows], tried.logits[rows]
    # A few rows at a time, so that the working copies stay in the processor's cache.
    totals = torch.cat([part.logsumexp(-1, keepdim=True) for part in logits.split(8)])
    best = logits.topk(LIKELIEST)
    following = torch.tensor(tokens[1:], dtype=torch.long, device=logits.device)
    keys, values, attention, normalizer, sink_mass = map(list, zip(*tried.results, strict=True))
    host = to_host(
        {
            "chosen": [logits[:-1].gather(1, following[:, None]) - totals[:-1]],
            "likeliest": [best.indices.float(), (best.values - totals).exp()],
            "key_norm": [_norm(torch.stack(_on(logits.device, keys)))],
            "value_norm": [_norm(torch.stack(_on(logits.device, values)))],
            "sink_mass": sink_mass,
            "normalizer": normalizer,
            "attention": [layer[:, :, detailed] for layer in attention],
        }
    )

    figures = np.zeros(len(tokens), figure_type)
    figures["token_id"] = tokens
    figures["loss"] = np.append(_first_loss(engine.logits, tokens[0]), -host["chosen"])
    figures["likeliest_ids"], figures["likeliest_probabilities"] = host["likeliest"]
    for name in ("sink_mass", "key_norm", "value_norm"):
        figures[name] = np.moveaxis(host[name], -1, 0)[rows].reshape(figures[name].shape)
    held = engine.cache.held + np.arange(1, len(tokens) + 1)
    held = np.minimum(held, engine.policy.budget or held)
    figures["cache_tokens"], figures["cache_bytes"] = held, held * engine.anatomy.token_bytes

    details = {}
    for place, row in enumerate(range(first + detailed.start, rows.stop)):
        own = host["attention"][:, :, :, place], host["normalizer"][..., row - first]
        details[int(tried.index[row])] = _detail(engine, tried, row, *own)
    return figures, details


def _norm(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, dtype=torch.float32)


def _first_loss(logits: np.ndarray, token: int) -> float:
    if not len(logits):
        return float("nan")  # nothing predicts the stream's first token
    shifted = logits - logits.max()
    return float(np.log(np.exp(shifted).sum()) - shifted[token])


def _detail(
    engine: Engine, tried: Pass, row: int, attention: np.ndarray, normalizer: np.ndarray
) -> Detail:
    """One query's visible keys, oldest first. `attention` is [layers, groups, heads, columns]."""
    layout, sieve = tried.layout, tried.layout.sieve
    place = row - layout.first_recorded
    visible = sieve.visible[:, :, place] if sieve else layout.visible[:, :, row]
    seen = np.where(visible, layout.origins, EMPTY)
    order = np.argsort(seen, kind="stable")[..., -visible.sum(-1).max() :]

    def in_order(array: np.ndarray) -> np.ndarray:
        if order.shape[:2] == (1, 1):
            return array.take(order[0, 0], axis=-1)  # several times faster
        return np.take_along_axis(array, order[:, :, None] if array.ndim == 4 else order, -1)

    origins = in_order(seen)
    positions = np.where(origins == EMPTY, EMPTY, layout.position_ids(tried.index[row], origins))
    layers = len(attention)
    return Detail(
        attention=in_order(attention).reshape(layers, -1, order.shape[-1]),
        normalizer=normalizer.reshape(layers, -1).copy(),
        origins=origins.astype(np.int32),
        positions=positions.astype(np.int32),
        scores=in_order(sieve.history[:, :, place]) if sieve else None,
        norms=in_order(_current_norms(engine, tried)) if engine.cache.start else None,
        guesses=tried.guesses if row == 0 else None,
    )


def _current_norms(engine: Engine, tried: Pass) -> np.ndarray:
    """[2, layers, groups, columns]. A rebuilt cache's keys are not those recorded on arrival."""
    layers = list(zip(engine.cache.keys, engine.cache.values, tried.results, strict=True))
    parts = {
        "keys": [_norm(torch.cat([keys, new.keys], 1)) for keys, _, new in layers],
        "values": [_norm(torch.cat([values, new.values], 1)) for _, values, new in layers],
    }
    return np.stack(list(to_host(parts).values()))
