"""One context and many questions: what more questions cost, and what the place of the cut does."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from explorer.bench.measure import Row, ratio, seconds
from explorer.bench.studies import all_samples, passages
from explorer.core.checked_model import Model
from explorer.core.engine import Engine
from explorer.loading.load import load
from explorer.policies import Dense, KVzip, SnapKV
from explorer.studies.choosing.choice import choose
from explorer.studies.layouts import CUTS

_COLOURS = ("red", "green", "blue", "black", "white")
_THINGS = ("gate", "chest", "cabinet", "tower")
_LOCKS = [f"{colour} {thing}" for thing in _THINGS for colour in _COLOURS]


def twenty(name: str, device: str) -> Iterator[Row]:
    """`choose` on one context, in a quarter of the bytes that the dense cache takes."""
    model = load(name, device, compile=False)
    [context], [questions] = _with_codes(model, all_samples(), 1, 1750, len(_LOCKS))
    length = len(model.vocabulary.ids(context))
    budget = Engine(model, Dense()).cache.forecast(length) / 4e6

    def ask(asked: list[dict[str, str]]) -> None:
        rows = [{"context": context, "questions": asked}]
        choose(model, rows, budget, policies=[SnapKV], formats=[])

    one, every = (seconds(partial(ask, asked)) for asked in (questions[:1], questions))
    work = f"choose, {len(questions)} questions on a context of {length:,} tokens"
    yield ratio(work, "one question", every, one, 3)


def cuts(name: str, device: str, book: str | None) -> Iterator[Row]:
    """The share of planted codes that each policy gives back, with either cut."""
    model = load(name, device, compile=False)
    contexts, questions = _with_codes(model, book or all_samples(), 8, 440, 6)
    pairs = zip(contexts, questions, strict=True)
    rows = [{"context": context, **question} for context, own in pairs for question in own]
    policies = [kind(capacity) for capacity in (64, 128, 256) for kind in (SnapKV, KVzip)]
    scores: dict[str, list[str]] = {}
    for cut in CUTS:
        table = choose(model, rows, 1e3, policies=policies, cut=cut, race=False).to_frame()
        for label, answers in zip(table["policy"], table["answers"], strict=True):
            scores.setdefault(label, []).append(f"{answers:.0%} after the {cut}")
    for policy in (Dense(), *policies):
        yield Row(f"{policy.label}, {len(rows)} answers, cut", "; ".join(scores[policy.label]))


def _with_codes(
    model: Model, text: str, count: int, length: int, codes: int
) -> tuple[list[str], list[list[dict[str, Any]]]]:
    """Return passages with evenly spread sentences that each state a code, and their questions."""
    random = np.random.default_rng(0)
    contexts = []
    questions = []
    for ids in passages(model, text, count, length):
        parts = [model.vocabulary.decode(x.tolist()) for x in np.array_split(ids, codes + 1)]
        context = parts[0]
        own = []
        for lock, part in zip(random.permutation(_LOCKS), parts[1:], strict=False):
            code = str(random.integers(1000, 10_000))
            statement = f"The code of the {lock} is"
            context += f"\n{statement} {code}.\n{part}"
            question = f"What is the code of the {lock}?"
            own.append({"question": question, "answer": code, "answer_prefix": statement})
        contexts.append(context)
        questions.append(own)
    return contexts, questions
