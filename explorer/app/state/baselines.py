"""The runs that are never drawn, but give a run's figures something to be compared with."""

from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

from explorer.app.state.playback import MOST_KEYS
from explorer.app.state.run_tokens import CHUNK, RunTokens
from explorer.core import limits
from explorer.core.checked_model import Model
from explorer.core.stream import Stream
from explorer.decoders import Greedy
from explorer.policies import Dense, Policy, Window
from explorer.policies.base import ENDLESS
from explorer.record.step import Step
from explorer.record.trace import Trace

_DENSE_TOKENS = 4096
_GREEDY_TOKENS = 64  # generated, on which Lookahead is timed against greedy
_REMEMBERED = 5  # for one text


class Baseline:
    """Reads `tokens` up to `end`. If it `writes`, it goes on from their end greedily."""

    def __init__(
        self, model: Model, policy: Policy, tokens: RunTokens, end: int, writes: bool = False
    ) -> None:
        self._stream, self._writes = Stream(model, policy, memory_mb=0), writes
        # The same lists in another RunTokens, which as a key of `_KNOWN` would never be freed.
        self._tokens, self.trace = RunTokens(tokens.ids, tokens.texts), self._stream.trace
        engine = self._stream.engine
        engine.expect(len(tokens.ids) * writes)
        reach = limits.longest_stream(engine.spec)
        self.end = min(end, reach, ENDLESS if policy.budget else MOST_KEYS)
        self._writer: Iterator[Step] | None = None

    @property
    def finished(self) -> bool:
        return len(self.trace) >= min(self.end, ENDLESS if self._writes else len(self._tokens.ids))

    def advance(self, until: int, checkpoint: Callable[[], None]) -> None:
        done, given = len(self.trace), len(self._tokens.ids)
        if done >= given:
            self._writer = self._writer or self._stream.generate(ENDLESS, Greedy())
            next(self._writer)
        else:
            end = given if self._writes else min(self.end, done + CHUNK, max(until, done) + 1)
            self._tokens.read_on(self._stream, end, checkpoint)

    def stop(self) -> None:
        self.end = len(self.trace)


_KNOWN: WeakKeyDictionary[RunTokens, dict[Policy, Baseline]] = WeakKeyDictionary()


class Baselines:
    """Of one run. Runs that read the same tokens share theirs."""

    def __init__(self, model: Model, policy: Policy, tokens: RunTokens) -> None:
        self._model, self._policy, self._tokens = model, policy, tokens
        self.readers: dict[str, Baseline | None] = {}  # None where the run is its own baseline
        self._greedy: Baseline | None = None

    def begin(self) -> None:
        wanted, size = {"dense": self._reading(Dense(), _DENSE_TOKENS)}, self._policy.size
        if size and size < limits.ceiling(self._model.anatomy):
            wanted["window"] = self._reading(Window(size), ENDLESS)
        self.readers = wanted

    def time_greedy(self, prompt: int) -> Trace:
        if self._greedy is None:
            given = RunTokens(self._tokens.ids[:prompt], self._tokens.texts[:prompt])
            self._greedy = Baseline(self._model, self._policy, given, prompt + _GREEDY_TOKENS, True)
        return self._greedy.trace

    def lagging(self, until: int) -> Baseline | None:
        """The one that is furthest short of step `until`."""
        every = filter(None, [*self.readers.values(), self._greedy])
        behind = (each for each in every if not each.finished and len(each.trace) <= until)
        return min(behind, key=lambda each: len(each.trace), default=None)

    def _reading(self, policy: Policy, end: int) -> Baseline | None:
        if policy.as_run(True) == self._policy.as_run(True):
            return None
        known = _KNOWN.setdefault(self._tokens, {})
        baseline = known.pop(policy, None) or Baseline(self._model, policy, self._tokens, end)
        known[policy] = baseline  # the most recently used come last
        if len(known) > _REMEMBERED:
            del known[next(iter(known))]
        return baseline
