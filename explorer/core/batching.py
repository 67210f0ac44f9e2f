"""Runs many streams' jobs, and chooses which of them share each pass.

A *job* is a generator that works on one stream. It yields each pass that it wants, is sent that
pass once it has been tried, and accepts it. So a job reads like the code for a lone stream:

    for request in engine.chunks(tokens):
        engine.accept((yield request))
"""

from collections.abc import Generator, Iterable, Iterator
from itertools import chain
from typing import Generic, TypeVar

from explorer.core import chunks
from explorer.core.cache import memory
from explorer.core.passes import Request, attempt_each
from explorer.core.tried import Pass

T = TypeVar("T")
Job = Generator[Request, Pass, T]

_SHARE = 0.5  # of the free memory, for the streams of a pass
_MOST_STREAMS = 64
# More tokens than these keep a device no busier. A pass always holds at least one stream.
_MOST_TOKENS = {"cuda": 8192}
_USUAL_MOST_TOKENS = 512


class _Started(Generic[T]):
    """A job, with the pass that it waits for or else its result."""

    request: Request | None
    result: T

    def __init__(self, job: Job[T]) -> None:
        self._job = job
        self.resume(None)

    def resume(self, outcome: Pass | Exception | None) -> None:
        self.request = None
        try:
            if outcome is None:
                self.request = next(self._job)
            elif isinstance(outcome, Exception):
                self.request = self._job.throw(outcome)
            else:
                self.request = self._job.send(outcome)
        except StopIteration as end:
            self.result = end.value


def run(jobs: Iterable[Job[T]]) -> Iterator[T]:
    """Yield the jobs' results in order. A job is started only when there is room for it.

    A pass's error is raised inside the job that caused it. If a job raises, so does this, and every
    stream is left with the tokens that it had finished.
    """
    waiting = map(_Started, jobs)
    started: list[_Started[T]] = []
    while True:
        pack = _next_pack(started, waiting)
        _advance(pack)
        while started and started[0].request is None:
            yield started.pop(0).result
        if not pack:
            return


def _advance(pack: list[_Started[T]]) -> None:
    """Run the passes that the jobs wait for, and let each job go on to its next."""
    outcomes = attempt_each([job.request for job in pack if job.request])
    pairs = zip(pack, outcomes, strict=True)
    # The jobs whose passes have succeeded come first, so that no error keeps them from theirs.
    for job, outcome in sorted(pairs, key=lambda pair: isinstance(pair[1], Exception)):
        job.resume(outcome)


def _next_pack(started: list[_Started[T]], waiting: Iterator[_Started[T]]) -> list[_Started[T]]:
    """Return as many of the earliest jobs as fit in one pass. New ones are added to `started`."""

    def start_more() -> Iterator[_Started[T]]:
        while not _is_full(started) and (job := next(waiting, None)):
            started.append(job)
            yield job

    pack: list[_Started[T]] = []
    room: _Room | None = None
    for job in chain(list(started), start_more()):
        if job.request is None:
            continue
        room = room or _Room(job.request)
        if not room.take(job.request):
            break
        pack.append(job)
    return pack


def _is_full(started: list[_Started[T]]) -> bool:
    """Whether their caches outweigh the free memory. A job may begin by copying a large one."""
    caches = [job.request.past.cache for job in started if job.request]
    return bool(caches) and sum(x.allocated_bytes for x in caches) > memory.least_free(caches[0])


def how_many_fit(request: Request) -> int:
    """Return how many requests like this one a pass can hold."""
    room = _Room(request)
    return sum(1 for _ in iter(lambda: room.take(request), False))


class _Room:
    """What is left of one pass. The first request always fits."""

    def __init__(self, first: Request) -> None:
        cache = first.past.cache
        self._bytes = _SHARE * memory.least_free(cache)
        self._tokens = _MOST_TOKENS.get(cache.anatomy.layers[0].device.type, _USUAL_MOST_TOKENS)
        self._streams = _MOST_STREAMS if first.runner.packs_streams else 1
        self._is_empty = True

    def take(self, request: Request) -> bool:
        """Make room for a request, and return whether there was any."""
        self._bytes -= _bytes_of(request)
        self._tokens -= len(request.tokens)
        self._streams -= 1
        fits = self._is_empty or min(self._bytes, self._tokens, self._streams) >= 0
        self._is_empty = False
        return fits


def _bytes_of(request: Request) -> int:
    """Return what a pass works in, and what its stream's cache will still take."""
    cache = request.past.cache
    vocabulary = request.runner.network.config.vocab_size
    working = chunks.pass_bytes(cache, len(request.tokens), request.needs, vocabulary)
    return working + memory.growth_bytes(cache, request.to_come).total()
