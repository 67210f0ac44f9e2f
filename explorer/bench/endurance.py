"""Whether time, memory and losses stay flat over very long streams."""

import gc
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np
import psutil
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from explorer.bench.measure import Row, interleaved, milliseconds
from explorer.bundle import SAMPLES, sample_text
from explorer.core.checked_model import wrap
from explorer.core.stream import Stream
from explorer.loading.load import load
from explorer.loading.parts import pick_device
from explorer.policies import Sink

_BOOK_MODEL, _BOOK_TOKENS = "EleutherAI/pythia-70m", 99_000
_PASSAGE = 1000
_PIECE = 256


def book(device: str, text: str | None) -> Iterator[Row]:
    model = load(_BOOK_MODEL, device, compile=False)
    ids = model.vocabulary.ids(text or "\n".join(map(sample_text, SAMPLES)))
    tenths = np.split(np.resize(ids, _BOOK_TOKENS), 10)  # a shorter text is repeated
    work = f"{_BOOK_TOKENS:,} tokens on Pythia-70m, end against second tenth"
    old, memory = Stream(model, Sink(4, 252)), []
    for tenth in tenths:
        levels = []
        for part in np.split(tenth, 20):
            old.feed(part)
            levels.append(_resident())
        memory.append(max(levels))
    last, second = memory[-1], memory[1]
    figures = f"peak memory {last / second - 1:+.1%}: {last:,.0f} against {second:,.0f} MB"
    yield Row(work, figures, "within 10%", last / second <= 1.1)

    # Timed by turns with a stream in its second tenth, since a machine's speed drifts over minutes.
    young = Stream(model, Sink(4, 252))
    young.feed(np.append(tenths[0], tenths[1][: 4 * _PIECE]))
    piece = tenths[1][-_PIECE:]
    late, early = interleaved(30, lambda: old.feed(piece), lambda: young.feed(piece))
    figures = f"time {late / early - 1:+.1%}: {milliseconds(late / _PIECE, early / _PIECE)} a token"
    yield Row(work, figures, "within 10%", late / early <= 1.1)


def endless(device: str) -> Iterator[Row]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=96, num_attention_heads=2, initializer_range=0.25, **sizes)
    model = wrap(LlamaForCausalLM(config).to(pick_device(device)), compile=False)
    passage = np.random.default_rng(0).integers(96, size=_PASSAGE).tolist()

    stream = Stream(model, Sink(4, 60), memory_mb=8)
    stream.feed(passage)
    yield _flat("100,000 generated", stream, lambda: deque(stream.generate(10_000), 0))

    stream = Stream(model, Sink(4, 60), memory_mb=8)
    yield _flat("4 million read", stream, lambda: deque(map(stream.feed, [passage] * 400)))
    losses = stream.nll
    drift = float(np.abs(losses[-_PASSAGE:] - losses[_PASSAGE - 1 : 2 * _PASSAGE - 1]).max())
    work = "A passage's losses in its 4,000th repeat, against its second"
    yield Row(work, f"differ by at most {drift:.0e} nats", "within 0.001", drift <= 1e-3)


def _flat(work: str, stream: Stream, tenth: Callable[[], object]) -> Row:
    marks = []
    for _ in range(10):
        tenth()
        marks.append((len(stream), _resident()))
    tokens, grown = np.subtract(marks[-1], marks[1])
    # Besides its row of numbers, a token has its id and a pointer to its text.
    per_token = stream.trace.records.number_type.itemsize + 12
    rest = grown - tokens * per_token / 1e6
    figures = f"{rest:+.0f} MB beyond the {per_token} bytes of numbers a token"
    met = bool(rest <= 0.1 * marks[1][1])
    return Row(f"Memory over {work} tokens, tiny model", figures, "within 10% of the process", met)


def _resident() -> float:
    gc.collect()
    return (psutil.Process().memory_info().rss + torch.cuda.memory_allocated()) / 1e6
