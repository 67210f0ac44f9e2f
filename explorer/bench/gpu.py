"""The step and a long prompt on a GPU. The model is made from a config, so nothing is fetched."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from explorer.bench.measure import Row, interleaved, milliseconds
from explorer.bench.reading import snapkv_prompt
from explorer.bench.steps import ROUNDS, step, stock_step, token_ids
from explorer.core.checked_model import Model, wrap
from explorer.core.stream import Stream
from explorer.loading.parts import pick_device
from explorer.policies import H2O, Dense, Policy, Sink, SnapKV


class Sizes(NamedTuple):
    config: dict[str, Any]
    cache: int
    steps: int
    prompt: int


_LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
_FULL = Sizes(_LLAMA_1B, cache=1024, steps=5000, prompt=32_000)
_WARM_UP = 16  # steps, within which a graph is captured and checked


def measure(device: str, sizes: Sizes = _FULL) -> Iterator[Row]:
    torch.manual_seed(0)
    with pick_device(device):
        hf_model = AutoModelForCausalLM.from_config(
            LlamaConfig(**sizes.config), dtype=torch.bfloat16
        )
    model = wrap(hf_model.eval())
    yield _agreement(model, sizes.cache // 4)
    for policy in (Sink.sized(sizes.cache), H2O.sized(sizes.cache)):
        yield _speed(model, policy, sizes.cache)
        yield _memory(model, policy, sizes.steps)
    yield snapkv_prompt(model, sizes.prompt, SnapKV.sized(sizes.cache), 1.3)


@torch.inference_mode()
def _agreement(model: Model, prompt: int) -> Row:
    """After a prompt with fused attention, after one with its weights, and in single steps."""
    ids, stream, found = token_ids(model, prompt + 2 * _WARM_UP), Stream(model, Dense()), []
    expected = model.hf_model(torch.tensor([ids], device=model.logits_device)).logits[0]
    pieces = [ids[: prompt // 2], ids[prompt // 2 : prompt], *([token] for token in ids[prompt:])]
    for number, piece in enumerate(pieces):
        list(stream.chunks(piece, attended=len(piece) if number else 0))
        theirs = expected[len(stream) - 1].float().cpu()
        found.append(float((torch.from_numpy(stream.logits) - theirs).std() / theirs.std()))
    if not all(error <= 0.1 for error in found):
        raise ValueError(f"the logits differ from stock's by {max(found):.0%} of their spread")
    return Row(
        "Logits in bfloat16", f"differ from stock's by at most {max(found):.1%} of their spread"
    )


def _speed(model: Model, policy: Policy, size: int) -> Row:
    once = step(model, policy)
    for _ in range(_WARM_UP):
        once()
    ours, theirs = interleaved(ROUNDS, once, stock_step(model, size))
    how = "as a graph" if model.runner.graphs else "plain"
    figures = f"{theirs / ours:.1f}× stock's speed, {how}: {milliseconds(ours, theirs)}"
    return Row(f"One step, {policy.label}", figures, "at least 3×", theirs / ours >= 3)


def _memory(model: Model, policy: Policy, steps: int) -> Row:
    """From the end of the first fifth, by when the attention that is kept has filled its budget."""
    once, marks = step(model, policy), []
    for count in (steps // 5, steps - steps // 5):
        for _ in range(count):
            once()
        marks.append((_device_bytes(model.logits_device), psutil.Process().memory_info().rss))
    device, host = ((after - before) / 1e6 for before, after in zip(*marks, strict=True))
    figures = f"{device:+.0f} MB on the device, {host:+.0f} MB on the host"
    return Row(
        f"Memory over {steps:,} steps, {policy.label}", figures, "flat on the device", device < 1
    )


def _device_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device)
    return torch.mps.current_allocated_memory() if device.type == "mps" else 0
