"""Predicts row by row, and resumes where an earlier run stopped."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from explorer.core import batching
from explorer.core.batching import Job
from explorer.core.checked_model import Model
from explorer.core.engine import Engine
from explorer.policies import Policy
from explorer.studies import replies
from explorer.studies.longbench import folder
from explorer.studies.longbench.inputs import Inputs, Prompts, fill
from explorer.studies.longbench.prompting import fitted_prompt
from explorer.studies.longbench.tasks import Task, task_of
from explorer.text import chat
from explorer.text.thoughts import Reply


def run(
    model: Model,
    policy: Policy,
    inputs: Inputs,
    prompts: Prompts,
    out: Path,
    max_length: int | None,
    asking: replies.Asking,
) -> None:
    """Write `out`/TASK.jsonl."""
    if model.tokenizer is None:
        raise ValueError(f"{model.name} has no tokenizer")
    Engine(model, policy)  # refuses a policy that does not suit the model, before a file is written
    settings = {
        "model": model.name,
        "weights": model.weights_checksum(),
        "configuration": _configuration(model),
        "dtype": model.dtype,
        "policy": policy.describe(),
        "max_length": max_length,
        "reply_tokens": asking.reply_tokens,
        "template_options": asking.template_options or None,
    }
    done = {}
    for name, count in inputs.counts.items():
        own = {"prompt": prompts.by_task[name], "rows": inputs.digests[name]}
        done[name] = folder.resume(out / f"{name}.jsonl", settings | own, count, prompts.source)

    def answer(name: str, row: dict[str, Any]) -> Job[tuple[str, dict[str, Any] | Exception]]:
        """An error is returned, so that the rows before this one are still finished and written."""
        try:
            task = task_of(name)
            text = fill(prompts.by_task[name], row)
            limits = asking.limits(task.new_tokens, thinks=task.chat)
            ids, tokens_cut = fitted_prompt(
                model, text, limits.tokens, task.chat, max_length, asking.template_options
            )
            reply = yield from predict(model, policy, task, ids, limits)
        except Exception as error:
            return name, error
        kept = {key: row[key] for key in ("answers", "all_classes", "length")}
        made = {"pred": reply.answer, **kept, "tokens_cut": tokens_cut}
        if reply.is_cut_off:
            made["thought_cut_off"] = True
        return name, made

    jobs = (answer(name, row) for name, row in _remaining(inputs, done))
    with tqdm(total=inputs.counts.total(), initial=sum(done.values()), unit="row") as bar:
        for name, made in batching.run(jobs):
            if isinstance(made, Exception):
                raise made
            folder.append(out / f"{name}.jsonl", made)
            bar.set_description(name)
            bar.update()


def _remaining(inputs: Inputs, done: dict[str, int]) -> Iterator[tuple[str, dict[str, Any]]]:
    seen: Counter[str] = Counter()
    for name, row in inputs:
        seen[name] += 1
        if seen[name] > done[name]:
            yield name, row


def predict(
    model: Model, policy: Policy, task: Task, ids: list[int], limits: replies.Limits
) -> Job[Reply]:
    engine = Engine(model, policy)
    for request in engine.chunks(ids):
        engine.accept((yield request))
    if not task.stops_at_line_break:
        return (yield from replies.write(model, engine, limits))
    line_break = model.vocabulary.encode("\n", starts_stream=False)[0][-1]
    writing = replies.write(model, engine, limits, more_stops=[line_break], may_be_empty=False)
    return (yield from writing)


def _configuration(model: Model) -> str:
    """Return a digest of what, besides the weights, decides a model's replies."""
    config, tokenizer = model.hf_model.config.to_diff_dict(), model.tokenizer
    config.pop("transformers_version", None)
    stops = sorted(chat.stop_tokens(model.hf_model, tokenizer))
    parts = [config, stops, tokenizer.chat_template, tokenizer.get_vocab()]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
