"""Predicts row by row, and resumes where an earlier run stopped."""

import json
import os
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

from explorer.core.decoders import Greedy
from explorer.core.policies import Policy
from explorer.core.runtime.engine import Engine
from explorer.core.runtime.model import Model
from explorer.core.text import chat
from explorer.record.files import naming_failures, replacing
from explorer.studies.longbench.inputs import Inputs, fill
from explorer.studies.longbench.prompting import prompt_ids
from explorer.studies.longbench.scoring import check_count
from explorer.studies.longbench.tasks import Task, task_of


@contextmanager
def claiming(out: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        claim = FileLock(out / ".lock").acquire(blocking=False)
    except Timeout:
        raise ValueError(
            f"another run is writing to {out}; wait, or choose another --out"
        ) from None
    with claim:
        yield


def run(
    model: Model,
    policy: Policy,
    inputs: Inputs,
    prompts: dict[str, str],
    out: Path,
    max_length: int | None,
) -> None:
    """Write `out`/TASK.jsonl."""
    if model.tokenizer is None:
        raise ValueError(f"{model.name} has no tokenizer")
    Engine(model, policy)  # refuses a policy that does not suit the model, before a file is written
    settings = {"model": model.name, "dtype": model.dtype, "policy": policy.describe()}
    done = {}
    for name, count in inputs.counts.items():
        own = {"max_length": max_length, "prompt": prompts[name], "rows": inputs.digests[name]}
        done[name] = _resume(out, name, settings | own, count)

    seen: Counter[str] = Counter()
    with tqdm(total=inputs.counts.total(), initial=sum(done.values()), unit="row") as bar:
        for name, row in inputs:
            seen[name] += 1
            if seen[name] <= done[name]:
                continue
            bar.set_description(name)
            text = predict(model, policy, task_of(name), fill(prompts[name], row), max_length)
            kept = {key: row[key] for key in ("answers", "all_classes", "length")}
            with naming_failures(path := out / f"{name}.jsonl"), path.open("ab") as file:
                file.write(json.dumps({"pred": text, **kept}).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            bar.update()


def predict(model: Model, policy: Policy, task: Task, prompt: str, max_length: int | None) -> str:
    engine = Engine(model, policy)
    ids = prompt_ids(model, prompt, task.new_tokens, task.chat, max_length)
    deque(engine.read(ids), maxlen=0)
    stops = chat.stop_tokens(model.hf_model, model.tokenizer)
    reply: list[int] = []
    if task.stops_at_line_break:
        stops.add(model.vocabulary.encode("\n", starts_stream=False)[0][-1])

    def at_least_one(_: list[int], logits: torch.Tensor) -> torch.Tensor:
        if reply or not task.stops_at_line_break:
            return logits
        return logits.index_fill(0, torch.tensor([*stops], device=logits.device), -torch.inf)

    for token in engine.generate(task.new_tokens, Greedy(), at_least_one):
        if token in stops:
            break
        reply.append(token)
    return str(model.tokenizer.decode(reply, skip_special_tokens=True))


def _resume(out: Path, task: str, settings: dict[str, Any], count: int) -> int:
    """How many rows are finished. A half-written last line is cut off, to be predicted again."""
    predictions, stamp = out / f"{task}.jsonl", out / f"{task}.settings"
    data = predictions.read_bytes() if predictions.exists() else b""
    if not data:
        with replacing(stamp) as file:
            file.write(json.dumps(settings | {"count": count}).encode())
        return 0
    earlier = json.loads(stamp.read_bytes()) if stamp.exists() else {}
    if changed := [name for name in settings if earlier.get(name) != settings[name]]:
        raise ValueError(
            f"{predictions} holds predictions made with another {', '.join(changed)}; "
            "choose another --out folder"
        )
    whole = data[: data.rfind(b"\n") + 1]
    try:
        rows = [json.loads(line) for line in whole.splitlines()]
    except ValueError as error:
        raise ValueError(f"{predictions} is damaged; remove it to start again") from error
    check_count(predictions, len(rows), count)
    os.truncate(predictions, len(whole))
    return len(rows)
