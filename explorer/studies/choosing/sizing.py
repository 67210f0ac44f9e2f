"""How many bytes a policy holds on some tasks, as it would be served."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from explorer import checks
from explorer.core.cache.cache import Cache
from explorer.core.checked_model import Model
from explorer.core.engine import Engine
from explorer.policies import Dense, Policy
from explorer.policies.quantized import stored_in
from explorer.serving import Lengths, ServingEngine
from explorer.studies import trials
from explorer.studies.choosing.task import Task
from explorer.studies.choosing.workload import Case, Workload

_KV_DTYPES = ("float32", "bfloat16", "float16")


class Sizer:
    def __init__(
        self, model: Model, workload: Workload, by: str, kv_dtype: Any, engine: ServingEngine | None
    ) -> None:
        self._model, self.engine = model, engine
        self.kv_dtype = _precision(model, kv_dtype, engine)
        self.tasks = {task for case in workload.cases for task in _budgeted(case, by)}
        self._shapes = _largest({(task.length, task.prompt) for task in self.tasks})
        length, self._prompt = map(max, zip(*self._shapes, strict=True))
        self.all_tasks = list(workload.tasks())
        self.lengths = Lengths(length, workload.longest_request)
        self._scale = getattr(torch, self.kv_dtype).itemsize / model.anatomy.dtype.itemsize
        if engine and model.anatomy.latent_bytes and engine.holds_latents(model):
            self._scale *= model.anatomy.latent_bytes / self._cache(Dense()).token_bytes

    def bytes(self, policy: Policy) -> int:
        """The most that it is expected to hold, once any prompt has been cut."""
        if self.engine and self.engine.only_masks(policy):
            policy = Dense()
        if (allocated := self._allocated(policy)) is not None:
            return allocated
        shapes = self._shapes if policy.rules.needs_prompt else [(self.lengths.text, self._prompt)]
        return self.served(policy, max(self._cache(policy, x[1]).forecast(*x) for x in shapes))

    def peak(self, policy: Policy) -> int:
        """The bytes of the longest prompt with any repetition of it, or 0 if none is cut."""
        if not policy.rules.cuts_prompt:
            return 0
        return self.served(policy, self._cache(policy).forecast(self.tokens_before_cut(policy)))

    def tokens_before_cut(self, policy: Policy) -> int:
        return trials.tokens_before_cut(self._model, policy, self.tasks)

    def dense_bytes(self, length: int) -> int:
        """The bytes of an unrounded cache that keeps all of a text of this length."""
        return self.served(Dense(), self._cache(Dense()).forecast(length))

    def served(self, policy: Policy, held: int) -> int:
        """From the bytes that a run holds here."""
        if not (stored := policy.rules.format):
            return round(held * self._scale)
        if stored.keys.method != "mlx":
            return held
        # Beside the numbers of a run are its scale and its offset, in the cache's precision.
        sizes = getattr(torch, self.kv_dtype).itemsize, self._model.anatomy.dtype.itemsize
        theirs, ours = (8 * stored.keys.bits + 2 * size for size in sizes)
        return round(held * theirs / ours)

    def evicts(self, policy: Policy, tasks: Iterable[Task]) -> list[bool]:
        """For each task, whether the last prediction is expected to miss a token."""
        stored = policy.rules.format
        whole, own = self._cache(stored_in(Dense(), stored and stored.name)), self._cache(policy)
        found = []
        for task in tasks:
            own = self._cache(policy, task.prompt) if policy.rules.pins_prompt else own
            held = max(task.length - 2, 1)
            found.append(own.forecast(held, min(task.prompt, held)) < whole.forecast(held))
        return found

    def _allocated(self, policy: Policy) -> int | None:
        """None unless the engine takes its memory in blocks of its own."""
        if not self.engine:
            return None
        places = partial(self.engine.places, policy, self._model, self.lengths.text)
        if places(None) is None:
            return None
        stores, total = self._cache(policy).stores, 0
        is_mixed = not all(each.layer.native_window for each in stores)
        for each in stores:
            window = each.layer.native_window if is_mixed else None
            total += (places(window) or 0) * each.layer.groups * each.head_bytes
        return self.served(policy, total)

    def _cache(self, policy: Policy, prompt: int = 0) -> Cache:
        engine = Engine(self._model, policy)
        engine.pin_prompt(prompt)
        return engine.cache


def _budgeted(case: Case, by: str) -> list[Task]:
    """Return the tasks on which the budget must hold: the user's own, and those that rank.

    The others only look into the cache. A policy that cuts its prompt need keep no room for them.
    """
    questions = [question.task for question in case.questions]
    if by == "answers" and case.answered:
        return [*questions, *case.dense_replies]
    return [*case.tasks("divergence"), *questions, *case.tasks(by)]


def _precision(model: Model, given: Any, engine: ServingEngine | None) -> str:
    is_half = bool(engine and engine.holds_half)
    if given is None:
        return "float16" if is_half and model.dtype == "float32" else model.dtype
    name = str(given).removeprefix("torch.") if isinstance(given, torch.dtype) else given
    if checks.one_of("kv_dtype", name, _KV_DTYPES) == "float32" and engine and is_half:
        raise ValueError(f"kv_dtype cannot be float32: {engine.name} holds half precision")
    return str(name)


def _largest(shapes: set[tuple[int, int]]) -> list[tuple[int, int]]:
    """Of lengths with their prompts, those whose prompt or whose rest no longer one reaches."""
    found, most_prompt, most_rest = [], -1, -1
    for length, prompt in sorted(shapes, reverse=True):
        if prompt > most_prompt or length - prompt > most_rest:
            found.append((length, prompt))
        most_prompt, most_rest = max(most_prompt, prompt), max(most_rest, length - prompt)
    return found
