"""Stepping, against stock transformers with the same number of cached tokens."""

import inspect
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaConfig

from explorer.bench import llama_cpp
from explorer.bench.measure import Row, interleaved, milliseconds, ratio, seconds
from explorer.bundle import SAMPLES, sample_text
from explorer.core.checked_model import Model, wrap
from explorer.core.model.network import input_device
from explorer.core.model.products import ThreadedLinear
from explorer.core.stream import Stream
from explorer.decoders import Greedy, Lookahead
from explorer.decoders.base import Decoder
from explorer.loading.load import load
from explorer.policies import H2O, Policy, Recompute, Sink
from explorer.record.trace import Trace

ROUNDS = 40


def plain(name: str, device: str) -> Iterator[Row]:
    model = load(name, device, compile=False)
    policies = Sink(4, 1020), H2O(512, 512)
    *ours, stock = interleaved(ROUNDS, *(step(model, x) for x in policies), stock_step(model, 1024))
    for policy, time in zip(policies, ours, strict=True):
        yield ratio(f"One plain step, {policy.label}", "stock's time", time, stock, 1.0)
    deep = narrow_model(32)
    for counted, which in ((deep, "32 narrow layers"), (model, "the model")):
        for policy in (Sink(4, 1020), H2O(512, 512)):
            calls, theirs = operations(counted, policy)
            work = f"Tensor operations in a step, {which}, {policy.label}"
            row = Row(work, f"{calls / theirs:.2f}× stock's: {calls:,} against {theirs:,}")
            yield row if counted is model else Row(*row[:2], "at most 1.4×", calls <= 1.4 * theirs)

    sink, again = interleaved(5, step(model, Sink(4, 1020)), step(model, Recompute(1024)))
    figures = f"{again / sink:.1f}× faster: {milliseconds(sink, again)}"
    yield Row("Sink against Recompute, cache 1,024", figures)


def compiled(name: str, device: str) -> Iterator[Row]:
    model = load(name, device, compile=True)
    if model.runner.compiled is None:
        yield Row("One step, compiled", "not measured: only the CPU's step is compiled")
        return
    policies = Sink(4, 1020), H2O(512, 512)
    steps = [step(model, policy) for policy in policies]
    again = step(wrap(model.hf_model, model.tokenizer, compile=True), policies[0])
    with TemporaryDirectory() as empty:  # each group has a process of its own
        os.environ |= {"TORCH_HOME": empty, "TORCHINDUCTOR_CACHE_DIR": empty}
        cold, warm = seconds(steps[0]), seconds(again)
    if not model.runner.is_compiled:
        yield Row("One step, compiled", "not measured: it could not be compiled here")
        return
    yield Row("Compiling, with an empty cache", f"{cold:.0f} s", "under 60 s", cold < 60)
    yield Row("Compiling, from its cache", f"{warm:.1f} s")
    *ours, stock, first, second, third = interleaved(
        ROUNDS, *steps, stock_step(model, 1024), *_floors(model)
    )
    for policy, time in zip(policies, ours, strict=True):
        work = f"One compiled step, {policy.label}"
        yield ratio(work, "stock's time", time, stock, 0.7)
        yield ratio(work, "the floor", time, min(first, second, third), 1.5)
    yield from llama_cpp.rows(model, ours[0])


def lookahead(name: str, device: str) -> Iterator[Row]:
    model = load(name, device, compile=False)
    prompts = {"a repeated sentence": "The cat sat on the mat. " * 5, "prose": sample_text()[:600]}
    for kind, prompt in prompts.items():
        ahead: list[Trace] = []
        greedy: list[Trace] = []
        ours, theirs = interleaved(
            3,
            _writing(model, prompt, Lookahead(), ahead),
            _writing(model, prompt, Greedy(), greedy),
        )
        figures = (
            f"{ahead[0].step_compression:.2f} tokens a pass; {ours / theirs:.2f}× greedy's time; "
            f"{'the same' if ahead[0].text == greedy[0].text else 'another'} text"
        )
        yield Row(f"Lookahead, 96 tokens after {kind}", figures)


def _writing(model: Model, prompt: str, decoder: Decoder, runs: list[Trace]) -> Callable[[], None]:
    def write() -> None:
        stream = Stream(model, Sink(4, 124))
        stream.feed(prompt)
        list(stream.generate(96, decoder))
        runs.append(stream.trace)

    return write


def narrow_model(layers: int) -> Model:
    """Return a Llama too narrow for the CPU's own weight products, so it has a GPU's operations."""
    config = LlamaConfig(
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        hidden_size=32,
        intermediate_size=48,
        vocab_size=96,
    )
    return wrap(AutoModelForCausalLM.from_config(config).eval(), compile=False)


def token_ids(model: Model, count: int) -> list[int]:
    """The sample texts, over and over; random tokens for a model with no tokenizer."""
    if model.tokenizer is None:
        return np.random.default_rng(0).integers(model.vocabulary.size, size=count).tolist()
    return list(islice(cycle(model.vocabulary.ids("\n".join(map(sample_text, SAMPLES)))), count))


def step(model: Model, policy: Policy) -> Callable[[], None]:
    """One token into a full cache, with everything recorded."""
    stream, full = Stream(model, policy), (policy.budget or 0) + 1
    ids = token_ids(model, full + 1000)
    stream.feed(ids[:full])
    following = cycle(ids[full:])
    return lambda: stream.feed([next(following)])


def operations(model: Model, policy: Policy) -> tuple[int, int]:
    """The calls into PyTorch, views included, of our step and of stock's."""
    stock = _stock_forward(model, policy.budget or 0)[0]
    return calls_in(step(model, policy)), calls_in(stock)


def calls_in(work: Callable[[], object], with_views: bool = True) -> int:
    """Return the calls into PyTorch of a second run, since the first lays the buffers out."""
    counter = _Counter(with_views)
    with torch.inference_mode():
        work()
        with counter:
            work()
    return counter.calls


class _Counter(TorchDispatchMode):
    def __init__(self, with_views: bool) -> None:
        super().__init__()
        self._with_views = with_views
        self.calls = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._with_views or not func.is_view:
            self.calls += 1
        return func(*args, **kwargs or {})


@torch.inference_mode()
def _stock_forward(model: Model, size: int) -> tuple[Callable[[], Any], Any]:
    """One token's pass after `size` others, and their cache."""
    stock = model.hf_model
    ids = torch.tensor([token_ids(model, size + 1)], device=input_device(stock))
    keyword = (
        "cache" if "cache" in inspect.signature(stock.forward).parameters else "past_key_values"
    )
    cache = getattr(stock(ids[:, :size], use_cache=True), keyword)
    return partial(stock, ids[:, size:], **{keyword: cache}), cache


def stock_step(model: Model, size: int) -> Callable[[], None]:
    forward, cache = _stock_forward(model, size)

    @torch.inference_mode()
    def once() -> None:
        forward().logits.cpu()  # a GPU has not finished until its result is fetched
        cache.crop(-1)

    return once


def _floors(model: Model) -> list[Callable[[], object]]:
    """The weight products alone: as PyTorch does them, on all cores, and as a mere sweep."""

    def products(root: torch.nn.Module, product: Callable[..., object]) -> Callable[[], object]:
        linears = [each for each in root.modules() if isinstance(each, torch.nn.Linear)]
        pairs = [(each, each.weight.new_ones(1, each.in_features)) for each in linears]
        return torch.inference_mode()(lambda: [product(*pair) for pair in pairs])

    # A compiled product is one sweep over the weights, as their sum is.
    return [
        products(model.hf_model, torch.nn.Linear.forward),
        products(model.hf_model, ThreadedLinear.forward),
        products(model.hf_model, lambda linear, _: linear.weight.sum()),
    ]
