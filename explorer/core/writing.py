"""Lets a decoder write tokens: for one stream, or for a batch of copies of one."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from explorer.core import batching
from explorer.core.batching import Job
from explorer.core.engine import Engine, Recorder
from explorer.core.model.guards import TENSOR_LOCK, without_autocast
from explorer.decoders.base import Choose, Decoder, Guessed
from explorer.text.vocabulary import Detokenizer


class Stops(NamedTuple):
    """Where a reply ends."""

    most_tokens: int
    tokens: Container[int]
    strings: Sequence[str]


class Written(NamedTuple):
    """A reply, which ends before its stop. `token_ids` include any that spell a stop string."""

    token_ids: list[int]
    text: str


def generate(
    engine: Engine, count: int, decoder: Decoder, stops: Container[int], recorder: Recorder
) -> Iterator[int]:
    """Write up to `count` tokens. One of `stops` ends that, and is not accepted."""
    engine.require_whole_prompt()
    choose = decoder.begin(engine)
    for _ in range(count):
        with TENSOR_LOCK, without_autocast():
            choice = choose(engine.logits)
            tried, node = choice if isinstance(choice, Guessed) else (engine.step(choice), 0)
            token = tried.tokens[node]
            if token in stops:
                return
            engine.accept(tried, node, recorder)
        yield token


def next_token(engine: Engine, choose: Choose, recorder: Recorder | None = None) -> Job[int]:
    """Add the token that a decoder chooses to a stream of a batch, and return it."""
    with TENSOR_LOCK, without_autocast():
        choice = choose(engine.logits)
    if isinstance(choice, Guessed):
        engine.accept(choice.tree, choice.node, recorder)
    else:
        engine.accept((yield engine.request_step(choice)), recorder=recorder)
    return engine.tokens[-1]


def replies(
    engine: Engine,
    detokenizer: Detokenizer,
    questions: Sequence[list[int]],
    decoders: Sequence[Decoder],
    stops: Stops,
) -> list[list[Written]]:
    """Return each decoder's reply to each question, from copies of `engine` that share passes."""
    jobs = (
        _reply(engine, detokenizer, question, decoder, stops)
        for question in questions
        for decoder in decoders
    )
    written = batching.run(jobs)
    return [[next(written) for _ in decoders] for _ in questions]


def _reply(
    context: Engine, detokenizer: Detokenizer, question: list[int], decoder: Decoder, stops: Stops
) -> Job[Written]:
    engine = context.copy()
    engine.recording = False
    detokenizer = detokenizer.copy()
    detokenizer.texts(question)
    for request in engine.chunks(question) if question else ():
        engine.accept((yield request))

    choose = decoder.begin(engine)
    token_ids: list[int] = []
    text = ""
    while len(token_ids) < stops.most_tokens:
        token = yield from next_token(engine, choose)
        if token in stops.tokens:
            break
        token_ids.append(token)
        text += detokenizer.texts([token])[0]
        if starts := [text.index(stop) for stop in stops.strings if stop in text]:
            return Written(token_ids, text[: min(starts)])
    return Written(token_ids, text)
