"""Reading and stepping, against stock transformers with the same number of cached tokens."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle

import torch

from explorer.bench.measure import Row, interleaved, milliseconds, seconds
from explorer.bundle import SAMPLES, sample_text
from explorer.core.decoders import Greedy, Lookahead
from explorer.core.decoders.base import Decoder
from explorer.core.model.network import input_device
from explorer.core.policies import Policy, Recompute, Sink
from explorer.core.runtime.load import load
from explorer.core.runtime.model import Model
from explorer.core.runtime.stream import Stream
from explorer.record.trace import Trace

_ROUNDS = 40


def plain(name: str, device: str) -> Iterator[Row]:
    model = load(name, device, compile=False)
    ids, stock = _ids(model)[:1024], _stock_step(model, 128)
    reading, stepping = interleaved(
        7, lambda: Stream(model, Sink(4, 124)).feed(ids), lambda: [stock() for _ in range(32)]
    )
    ours, theirs = reading / len(ids), stepping / 32
    figures = f"{theirs / ours:.1f}× stock's speed: {milliseconds(ours, theirs)} a token"
    yield Row("Reading 1,024 tokens, cache 128", figures, "at least 20×", theirs / ours >= 20)

    for size, most in ((128, 1.1), (1024, 1.0)):
        step = _step(model, Sink.sized(size))
        ours, theirs = interleaved(_ROUNDS, step, _stock_step(model, size))
        figures = f"{ours / theirs:.2f}× stock's time: {milliseconds(ours, theirs)}"
        yield Row(f"One step, cache {size:,}", figures, f"at most {most}×", ours / theirs <= most)

    ours, theirs = interleaved(5, step, _step(model, Recompute(1024)))
    figures = f"{theirs / ours:.1f}× faster: {milliseconds(ours, theirs)}"
    yield Row("Sink against Recompute, cache 1,024", figures)


def compiled(name: str, device: str) -> Iterator[Row]:
    from torch._inductor.utils import fresh_cache

    model = load(name, device, compile=True)
    step = _step(model, Sink.sized(1024))
    with fresh_cache():
        cold = seconds(step)
    if not (model.compiled and model.compiled.ready):
        yield Row("One step, compiled", "not measured: it could not be compiled here")
        return
    yield Row("Compiling, with an empty cache", f"{cold:.0f} s", "under 60 s", cold < 60)
    ours, stock, floor = interleaved(_ROUNDS, step, _stock_step(model, 1024), _floor(model))
    for against, theirs, most in (("stock's time", stock, 0.6), ("the floor", floor, 1.5)):
        figures = f"{ours / theirs:.2f}× {against}: {milliseconds(ours, theirs)}"
        met = ours / theirs <= most
        yield Row("One step, compiled, cache 1,024", figures, f"at most {most}×", met)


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


def _ids(model: Model) -> list[int]:
    return model.vocabulary.ids("\n".join(map(sample_text, SAMPLES)))


def _step(model: Model, policy: Policy) -> Callable[[], None]:
    """One token into a full cache, with everything recorded."""
    stream, ids = Stream(model, policy), _ids(model)
    stream.feed(ids[: (policy.budget or 0) + 1])
    following = cycle(ids[len(stream) :])
    return lambda: stream.feed([next(following)])


@torch.inference_mode()
def _stock_step(model: Model, size: int) -> Callable[[], None]:
    stock = model.hf_model
    ids = torch.tensor([_ids(model)[: size + 1]], device=input_device(stock))
    keyword = (
        "cache" if "cache" in inspect.signature(stock.forward).parameters else "past_key_values"
    )
    cache = getattr(stock(ids[:, :size], use_cache=True), keyword)
    forward = partial(stock, ids[:, size:], **{keyword: cache})

    @torch.inference_mode()
    def step() -> None:
        forward().logits.cpu()  # a GPU has not finished until its result is fetched
        cache.crop(-1)

    return step


def _floor(model: Model) -> Callable[[], None]:
    """The weight products alone, as PyTorch does them."""
    linears = [each for each in model.hf_model.modules() if isinstance(each, torch.nn.Linear)]
    pairs = [(each.weight.new_ones(1, each.in_features), each.weight) for each in linears]

    @torch.inference_mode()
    def products() -> None:
        outputs = [torch.nn.functional.linear(vector, weight) for vector, weight in pairs]
        outputs[-1].cpu()

    return products
