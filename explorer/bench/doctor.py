"""`sink-explorer doctor`: whether this machine gives right results, and how fast.

Its models are made from a config, so that it needs no network.
"""

import platform
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from explorer import __version__
from explorer.bench.batches import stepping
from explorer.bench.measure import Row, interleaved, machine, milliseconds, ratio
from explorer.bench.reading import scoring, snapkv_prompt
from explorer.bench.steps import step, stock_step, token_ids
from explorer.core.cache.memory import free_memory
from explorer.core.checked_model import Model, wrap
from explorer.core.eviction.scan import can_scan
from explorer.core.stream import Stream
from explorer.loading.load import load
from explorer.loading.parts import pick_device
from explorer.loading.precision import native_halves
from explorer.policies import H2O, RKV, Dense, Policy, Sink, SnapKV
from explorer.words import size_text


class Sizes(NamedTuple):
    config: dict[str, Any]
    cache: int
    steps: int  # over which memory must stay flat
    prompt: int  # for SnapKV


def _llama(width: int, layers: int, vocabulary: int) -> dict[str, Any]:
    return {
        **{"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers},
        **{"num_attention_heads": width // 64, "num_key_value_heads": width // 256},
        **{"vocab_size": vocabulary, "max_position_embeddings": 2**17, "tie_word_embeddings": True},
    }


_SMALL = Sizes(_llama(512, 8, 8192), cache=1024, steps=250, prompt=2000)
_LARGE = Sizes(_llama(2048, 16, 128_256), cache=1024, steps=250, prompt=4000)
_PACKAGES = "torch transformers accelerate numpy ipython ipykernel ipywidgets anywidget voila"
_WARM_UP = 16  # steps, within which a graph is captured and checked
_ROUNDS = 20
_STREAMS = 16


def report(name: str | None, device: str, full: bool, sizes: Sizes | None = None) -> bool:
    """Print a Markdown table, and return whether every check passed. Speed is no check."""
    target = pick_device(device)
    sizes = sizes or (_SMALL if target.type == "cpu" else _LARGE)
    sizes = sizes._replace(steps=5000, prompt=32_000) if full else sizes
    print(f"sink-explorer {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(", ".join(f"{each} {_version(each)}" for each in _PACKAGES.split()))
    print(f"{machine(target)}, {size_text(free_memory(target))} free\n")
    print("| Check | Found | Target | Met |\n|---|---|---|---|", flush=True)
    halves, models = native_halves(target), []

    def self_check(dtype: torch.dtype) -> Iterator[Row]:
        shallow = _random(sizes.config | {"num_hidden_layers": 2, "vocab_size": 512}, target, dtype)
        yield Row(f"Self-check in {shallow.dtype}", shallow.self_check)

    def open_model() -> Iterator[Row]:
        is_cpu = target.type == "cpu"  # where compiling alone would take the minute
        if name:
            models.append(load(name, device, compile=not is_cpu))
        else:
            models.append(_random(sizes.config, target, torch.float32 if is_cpu else halves[-1]))
        what = name or f"A random Llama of {models[0].hf_model.num_parameters():,} weights"
        yield Row(f"{what}, in {models[0].dtype}", models[0].self_check)
        yield _agreement(models[0], sizes.cache // 4)

    checks = {f"Self-check in {x}": partial(self_check, x) for x in (torch.float32, *halves)}
    passed = [_print_rows(*each) for each in (checks | {"The model": open_model}).items()]
    for model in models:
        for kind in (Sink, H2O, RKV):
            policy = kind.sized(sizes.cache)
            passed.append(_print_rows(policy.label, partial(_steps, model, policy, sizes.steps)))
        passed.append(_print_rows("Many streams", partial(_streams, model, sizes)))
        passed.append(_print_rows("Reading under H2O", partial(_scoring, model, sizes)))
        passed.append(_print_rows("SnapKV", partial(_prompt, model, sizes)))
    return all(passed)


def _print_rows(what: str, rows: Callable[[], Iterator[Row]]) -> bool:
    """A failure is a row too, so that the report goes on."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        try:
            for row in rows():
                print(row, flush=True)
        except Exception as error:
            print(Row(what, f"FAILED: {error!r}"), flush=True)
            return False
        finally:
            for words in dict.fromkeys(str(x.message) for x in caught if x.category is UserWarning):
                print(Row(what, words), flush=True)
    return True


def _version(package: str) -> str:
    found = (each.version for each in metadata.distributions(name=package))
    return next(found, "absent")


def _random(config: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Model:
    torch.manual_seed(0)
    with device:
        hf_model = AutoModelForCausalLM.from_config(LlamaConfig(**config), dtype=dtype)
    return wrap(hf_model.eval(), compile=device.type != "cpu")


@torch.inference_mode()
def _agreement(model: Model, prompt: int) -> Row:
    """After a prompt with fused attention, after one with its weights, and in single steps."""
    ids, stream, found = token_ids(model, prompt + _WARM_UP), Stream(model, Dense()), []
    expected = model.hf_model(torch.tensor([ids], device=model.logits_device)).logits[0]
    pieces = [ids[: prompt // 2], ids[prompt // 2 : prompt], *([token] for token in ids[prompt:])]
    for number, piece in enumerate(pieces):
        list(stream.chunks(piece, attended=len(piece) if number else 0))
        theirs = expected[len(stream) - 1].float().cpu()
        found.append(float((torch.from_numpy(stream.logits) - theirs).std() / theirs.std()))
    if not all(error <= 0.1 for error in found):
        raise ValueError(f"the logits differ from stock's by {max(found):.0%} of their spread")
    figures = f"differ from stock's by at most {max(found):.1e} of their spread"
    return Row(f"Logits over {len(ids)} tokens", figures)


def _steps(model: Model, policy: Policy, steps: int) -> Iterator[Row]:
    once, device, marks = step(model, policy), model.logits_device, []
    for _ in range(_WARM_UP):
        once()
    ours, theirs = interleaved(_ROUNDS, once, stock_step(model, policy.size or 0))
    how = "replayed as a graph" if model.runner.graphs else "plain"
    figures = f"{theirs / ours:.1f}× stock's speed, {how}: {milliseconds(ours, theirs)}"
    row = Row(f"One step, {policy.label}", figures)
    yield Row(*row[:2], "at least 3×", theirs / ours >= 3) if device.type == "cuda" else row
    if device.type == "cpu":
        return
    # A period's first cut, and the attention that is kept, need memory of their own at first.
    for count in (max(steps // 5, policy.rules.period or 0), steps):
        for _ in range(count):
            once()
        marks.append((_device_bytes(device), psutil.Process().memory_info().rss))
    there, host = ((after - before) / 1e6 for before, after in zip(*marks, strict=True))
    figures = f"{there:+.0f} MB on the device, {host:+.0f} MB on the host"
    yield Row(f"Memory over {steps:,} steps", figures, "flat on the device", there < 1)


def _streams(model: Model, sizes: Sizes) -> Iterator[Row]:
    policy = Sink.sized(sizes.cache)
    works = [stepping(model, policy, count) for count in (_STREAMS, 1)]
    for work in works * _WARM_UP:
        work()
    together, alone = interleaved(_ROUNDS, *works)
    row = ratio(f"A step of {_STREAMS} streams, {policy.label}", "one's time", together, alone, 2)
    yield row if model.logits_device.type == "cuda" else Row(row.work, row.measured)


def _scoring(model: Model, sizes: Sizes) -> Iterator[Row]:
    is_compiled = can_scan(model.logits_device, 1, sizes.cache)
    yield Row("The scan for H2O and TOVA", "compiled" if is_compiled else "a plain loop")
    tokens = min(2 * sizes.cache, model.trained_length or 2 * sizes.cache)
    yield scoring(model, tokens, tokens // 2, 3)


def _prompt(model: Model, sizes: Sizes) -> Iterator[Row]:
    tokens = min(sizes.prompt, (model.trained_length or sizes.prompt + 1) - 1)
    yield snapkv_prompt(model, tokens, SnapKV.sized(min(sizes.cache, tokens // 2)), 1.2, rounds=1)


def _device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    return torch.mps.current_allocated_memory()
