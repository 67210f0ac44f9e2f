"""`choose(…, fit=True)`: a budget for each head, fitted to texts on which nothing is judged."""

from concurrent.futures import Executor

from explorer.core.checked_model import Model
from explorer.policies import H2O
from explorer.studies import copies, trials
from explorer.studies.budgets.study import budgets_on, widened
from explorer.studies.choosing.candidates import Spec
from explorer.studies.choosing.measuring import with_dense_reply
from explorer.studies.choosing.workload import Case

SHARE_OF_WORK = 0.25  # of a choice's progress
_MOST_TEXTS = 8
_MOST_TRIED = 32  # texts, as ones to fit to
_SEEN_OF_SCORED = 0.2  # the share of a judged text's scored phrases that the fit may have read
_SEEN_OF_PROMPT = 0.8  # or of its turns, where only a reply that Dense has yet to write is scored


def split(model: Model, cases: list[Case], by: str) -> tuple[list[Case], list[Case]]:
    """Return the cases to fit to, and those to judge on. A case holds all near-copies of its text.

    They take turns by length, so that both get long texts. A case whose scored words the fit reads
    in other texts is on neither side. At least as many are judged as are fitted to.
    """
    if len(cases) < 2:
        raise ValueError(
            "fit needs at least two texts that are not near-copies: some to fit to, and the others "
            "to judge on. Give several passages"
        )
    scored = {case: _scored_phrases(model, case) for case in cases}
    in_turn = sorted(cases, key=lambda case: (not case.tasks(by), -case.reading.length))
    fitted_to: list[Case] = []
    judged = cases
    seen: set[int] = set()
    for case in (in_turn[1::2] + in_turn[::2])[:_MOST_TRIED]:
        whole = copies.phrases_in(copies.words_of(model, case.document))
        more = seen.union(whole.tolist(), scored[case])
        unseen = [x for x in judged if x is not case and _is_unseen(x, scored[x], more)]
        if len(unseen) > len(fitted_to) and any(x.tasks(by) for x in unseen):
            fitted_to.append(case)
            judged = unseen
            seen = more
        if len(fitted_to) == _MOST_TEXTS:
            break
    if not fitted_to:
        raise ValueError(
            "fit found no text to judge on: what would be scored also occurs in the text that is "
            "fitted to. Give passages that do not overlap, or chats whose turns and replies differ"
        )
    return fitted_to, judged


def _scored_phrases(model: Model, case: Case) -> set[int]:
    """A prompt's turns stand for the reply that Dense will write."""
    if len(case.reading.scored):
        words = copies.words_in(model, case.document, case.reading.scored)
    else:
        words = copies.turn_words(model, case.document)
    return set(copies.phrases_in(words).tolist())


def _is_unseen(case: Case, scored: set[int], seen: set[int]) -> bool:
    share = _SEEN_OF_SCORED if len(case.reading.scored) else _SEEN_OF_PROMPT
    return len(scored & seen) <= share * len(scored)


def fitted(
    model: Model, cases: list[Case], executor: Executor | None, progress: trials.Progress
) -> Spec:
    """Return H2O with a budget for each head, as a kind that can be sized."""

    def allow_cancelling(_: int) -> None:
        if progress:
            progress(0.0)

    readings = (widened(case.reading, case.document) for case in cases)
    tasks = [with_dense_reply(model, task, allow_cancelling) for task in readings]
    budgets = budgets_on(model, tasks, H2O, executor, progress, notes=(), skipped_rows={})
    return Spec(budgets.policy, "Fitted H2O")


def part_of(progress: trials.Progress, start: float, end: float) -> trials.Progress:
    """Return the progress of a stage, which moves `progress` from `start` to `end`."""
    return progress and (lambda share: progress(start + share * (end - start)))
