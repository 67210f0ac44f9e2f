"""Many streams in one pass, and heads of unequal size in one table."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from explorer.bench.measure import Row, interleaved, ratio
from explorer.bench.steps import calls_in, narrow_model, step, token_ids
from explorer.compat.generation import step_together
from explorer.compat.streaming import streaming
from explorer.core.checked_model import Model
from explorer.core.engine import Engine
from explorer.core.model.guards import TENSOR_LOCK
from explorer.core.model.network import input_device
from explorer.core.stream import Stream
from explorer.loading.load import load
from explorer.policies import H2O, Adaptive, Policy, Pyramid, Sink

_ROWS = 8
_PROMPT = 32  # tokens of the longest row; each other has two fewer than the one before
_NEW = 32
_STREAMS = 16


def batches(name: str, device: str) -> Iterator[Row]:
    model = load(name, device, compile=False)
    yield _drop_in(model)

    deep = narrow_model(16)
    one, many = (stepping(deep, Sink(4, 60), count) for count in (1, _STREAMS))
    alone, together = (calls_in(each, with_views=False) for each in (one, many))
    figures = f"{together / alone:.2f}× one stream's: {together:,} against {alone:,}"
    yield Row(f"Kernels in a step of {_STREAMS} streams, 16 narrow layers", figures)

    plain = H2O(48, 16)
    works = {
        "a step on 12 layers": partial(step, narrow_model(12)),
        "128 tokens on 2 layers": partial(_reading, narrow_model(2)),
    }
    for work, prepare in works.items():
        own = calls_in(prepare(plain))
        for policy in (Pyramid(plain), Adaptive(plain)):
            calls = calls_in(prepare(policy))
            figures = f"{calls / own:.2f}× {plain.label}'s: {calls:,} against {own:,}"
            name = f"Calls into PyTorch, {work}, {type(policy).__name__}"
            yield Row(name, figures, "at most 1.3×", calls <= 1.3 * own)


def stepping(model: Model, policy: Policy, streams: int) -> Callable[[], object]:
    """Return a function that writes one greedy token in each of some streams with full caches."""
    engine = Engine(model, policy)
    list(engine.read(token_ids(model, (policy.budget or 0) + 1)))
    engines = [engine.copy() for _ in range(streams)]

    def write() -> None:
        with TENSOR_LOCK:
            step_together(engines, [each.logits.argmax() for each in engines])

    return write


def _drop_in(model: Model) -> Row:
    stock = model.hf_model
    ours = streaming(stock, Sink(4, 1020))
    ids = torch.tensor(token_ids(model, _ROWS * _PROMPT)).view(_ROWS, _PROMPT)
    is_real = torch.arange(_PROMPT) >= 2 * torch.arange(_ROWS)[:, None]
    ids = ids.to(input_device(stock))
    settings: dict[str, Any] = {"attention_mask": is_real.long().to(ids.device), "pad_token_id": 0}
    settings |= {"do_sample": False, "max_new_tokens": _NEW, "min_new_tokens": _NEW}
    first, second = interleaved(
        3,
        lambda: ours.generate(ids, **settings).cpu(),
        lambda: stock.generate(ids, **settings).cpu(),
    )
    work = f"The drop-in, {_ROWS} rows of {_NEW} new tokens"
    return ratio(work, "stock's batch", first, second, 1.2)


def _reading(model: Model, policy: Policy) -> Callable[[], None]:
    ids = token_ids(model, 128)
    return lambda: Stream(model, policy).feed(ids)
