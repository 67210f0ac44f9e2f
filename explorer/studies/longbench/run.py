"""Predicts row by row, and resumes where an earlier run stopped."""

import hashlib
import json
import os
from collections import deque
from itertools import takewhile
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm import tqdm

from explorer.core.decoders import Greedy
from explorer.core.policies import Policy
from explorer.core.runtime.engine import Engine
from explorer.core.runtime.model import Model
from explorer.core.text import chat
from explorer.record.files import replacing
from explorer.studies.longbench.inputs import Row, fill
from explorer.studies.longbench.tasks import TASKS, Task

_TEMPLATE_ROOM = 64  # tokens left free for a chat template


def run(
    model: Model,
    policy: Policy,
    tasks: dict[str, list[Row]],
    prompts: dict[str, str],
    out: Path,
    max_length: int | None,
) -> pd.DataFrame:
    """Write `out`/TASK.jsonl, and return each task's score."""
    if model.tokenizer is None:
        raise ValueError(f"{model.name} has no tokenizer")
    settings: dict[str, Any] = {
        "model": model.name,
        "dtype": model.dtype,
        "policy": policy.describe(),
    }
    settings |= {"max_length": max_length}
    done = {}
    for name, rows in tasks.items():
        digest = hashlib.sha256(json.dumps(rows).encode()).hexdigest()
        done[name] = _resume(out, name, {**settings, "prompt": prompts[name], "rows": digest})

    total, finished = (sum(map(len, each.values())) for each in (tasks, done))
    with tqdm(total=total, initial=finished, unit="row") as bar:
        for name, rows in tasks.items():
            bar.set_description(name)
            with (out / f"{name}.jsonl").open("ab") as file:
                for row in rows[len(done[name]) :]:
                    text = predict(model, policy, TASKS[name], fill(prompts[name], row), max_length)
                    kept = {key: row[key] for key in ("answers", "all_classes", "length")}
                    done[name].append({"pred": text, **kept})
                    file.write(json.dumps(done[name][-1]).encode() + b"\n")
                    file.flush()
                    os.fsync(file.fileno())
                    bar.update()
    scores = [
        (name, len(rows), 100 * sum(map(TASKS[name].score, rows)) / len(rows))
        for name, rows in done.items()
    ]
    return pd.DataFrame(scores, columns=["task", "rows", "score"])


def predict(model: Model, policy: Policy, task: Task, prompt: str, max_length: int | None) -> str:
    vocabulary, tokenizer = model.vocabulary, model.tokenizer
    if max_length is None and model.trained_length:
        max_length = max(2, model.trained_length - task.new_tokens - _TEMPLATE_ROOM)
    ids = vocabulary.encode(prompt, starts_stream=False)[0]
    if max_length and len(ids) > max_length:  # the instructions are at the two ends
        half = max_length // 2
        prompt = vocabulary.decode(ids[:half]) + vocabulary.decode(ids[-half:])
    templated = task.chat and chat.has_template(tokenizer)
    text = chat.turn(tokenizer, prompt, None).text if templated else prompt

    engine = Engine(model, policy)
    deque(engine.read(vocabulary.encode(text, starts_stream=not templated)[0]), maxlen=0)
    stops = chat.stop_tokens(model.hf_model, tokenizer)
    reply = takewhile(lambda token: token not in stops, engine.generate(task.new_tokens, Greedy()))
    return str(tokenizer.decode(list(reply), skip_special_tokens=True))


def _resume(out: Path, task: str, settings: dict[str, Any]) -> list[Row]:
    """The rows that are finished. A half-written last line is cut off, to be predicted again."""
    predictions, stamp = out / f"{task}.jsonl", out / f"{task}.settings"
    out.mkdir(parents=True, exist_ok=True)
    data = predictions.read_bytes() if predictions.exists() else b""
    if not data:
        with replacing(stamp) as file:
            file.write(json.dumps(settings).encode())
        return []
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
    os.truncate(predictions, len(whole))
    return rows
