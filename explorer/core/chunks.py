"""How a text is cut into passes, and what a pass takes of memory."""

from collections.abc import Iterator
from typing import NamedTuple

from explorer.core import shift
from explorer.core.cache import memory
from explorer.core.cache.cache import Cache
from explorer.core.cache.schedule import tokens_to_cut
from explorer.core.cache.spec import Timing
from explorer.core.plan import Needs

# The most tokens of a chunk, by device. A processor's own caches favour short chunks.
_LONGEST_WEIGHED = {"cuda": 512}
_LONGEST_FUSED = {"cuda": 4096}
_USUAL_WEIGHED = 128
_USUAL_FUSED = 512
_CPU_BYTES = 128e6  # for the attention weights of one chunk
_SHARE = 0.25  # of the free memory


class Wanted(NamedTuple):
    """What a reader wants of a text. Both are also worked out for the last token of any chunk."""

    attended: int = 0  # the attention of so many of the last tokens
    logits: int = 1  # the logits of so many of the last tokens


def next_chunk(
    cache: Cache, length: int, left: int, wanted: Wanted, vocabulary: int, most: int
) -> tuple[int, Needs]:
    """Return the size and the needs of the pass after `length` tokens, with `left` to be read.

    It has at `most` so many tokens.
    """
    is_attended = left <= wanted.attended
    size = left if is_attended else left - wanted.attended
    size = min(size, most)
    fused = False
    if size > 1:
        fusable = 0 if is_attended else _fusable_tokens(cache, length)
        fused = fusable > 1
        size = min(size, fusable) if fused else size
        logits = vocabulary if wanted.logits > 1 else 0
        # A layer with a knock-out works out its weights, even in a fused pass.
        is_light = fused and not cache.spec.knocks_in(length, length + size)
        size = min(size, longest(cache, is_light, is_attended, logits), *_stops(cache, length))
    attended = slice(0 if is_attended else size - 1, size)
    with_logits = wanted.logits - (left - size)
    return size, Needs(attended, max(1, min(size, with_logits)), fused)


def longest(cache: Cache, fused: bool, attended: bool = False, logits: int = 0) -> int:
    """Return the most tokens that a pass can hold.

    attended: the attention of all of them is kept.
    logits: how many each token has, or 0 if only the last one's are needed.
    """
    if cache.anatomy.reads_singly:
        return 1
    device = cache.anatomy.layers[0].device.type
    budget = _SHARE * memory.least_free(cache)
    token_bytes = _token_bytes(cache) + 8 * logits
    expires = any(table.retention.expires for table in cache.tables)
    is_first = cache.held == 0 and not expires
    if fused and is_first and not (device == "cpu" and logits):
        return max(1, int(budget // token_bytes))  # it is plainly causal, and needs no mask

    size = _LONGEST_WEIGHED.get(device, _USUAL_WEIGHED)
    if fused and not expires:  # a key that expires is still multiplied with the whole chunk
        size = _LONGEST_FUSED.get(device, _USUAL_FUSED)
    if not fused and device == "cpu":
        budget = min(budget, _CPU_BYTES)
        token_bytes = 0
    token_bytes += _pair_bytes(cache, fused, attended) * (cache.held + size)
    return max(1, min(size, int(budget // token_bytes)))


def longest_weighed(cache: Cache, length: int) -> int:
    """Return the most tokens of a pass after `length` that holds one layer's logits at a time."""
    return min([longest(cache, fused=False), *_stops(cache, length)])


def pass_bytes(cache: Cache, tokens: int, needs: Needs, vocabulary: int) -> int:
    """Return about how much memory a pass works in."""
    all_attended = needs.attended == slice(0, tokens)
    attention = _pair_bytes(cache, needs.fused, all_attended) * (cache.held + tokens)
    return tokens * (_token_bytes(cache) + attention) + 8 * vocabulary * needs.logits


def _token_bytes(cache: Cache) -> int:
    """Every layer's queries, keys and values are kept, beside the workings of one layer."""
    anatomy = cache.anatomy
    width = anatomy.heads * max(layer.key_channels for layer in anatomy.layers)
    return width * (3 * anatomy.dtype.itemsize * len(anatomy.layers) + 96)


def _pair_bytes(cache: Cache, fused: bool, attended: bool) -> int:
    """Return the bytes for each pair of a query and a column."""
    anatomy = cache.anatomy
    if fused:  # only the masks
        return 32 * sum(1 if table.alike else anatomy.groups for table in cache.tables)
    if not attended:
        return 16 * anatomy.heads  # a few copies of one layer's logits
    copies = 1 if anatomy.layers[0].device.type == "cpu" else 2  # one more to be sent
    return 4 * anatomy.heads * len(anatomy.layers) * copies


def _fusable_tokens(cache: Cache, length: int) -> int:
    """Return how long the next pass can be if it is never to hold the attention's weights."""
    spec = cache.spec
    if spec.timing is Timing.EACH_TOKEN or not cache.anatomy.can_fuse:
        return 0
    return shift.unshifted_tokens(cache, length)


def _stops(cache: Cache, length: int) -> Iterator[int]:
    """Yield numbers of tokens beyond which the next pass must not go."""
    spec = cache.spec
    moves_keys = spec.numbering.moves_keys
    yield from tokens_to_cut(cache, length).values()
    if spec.rereads:
        yield max(1, spec.rereads + 1 + cache.start - length)
    if moves_keys and (spec.has_users_sees or not spec.numbering.is_bounded):
        yield 1  # a user's code may change any id with any token
    if not (moves_keys or (spec.merges and spec.timing is Timing.EACH_TOKEN)):
        return
    # An eviction changes the ids or the vectors of the keys that stay, so it ends the pass.
    for table in cache.tables:
        retention = table.retention
        if moves_keys and retention.window:
            yield max(1, retention.window - int(table.held.max()))
        if spec.timing is not Timing.PERIOD:
            held = table.held - (retention.pinned(length) if spec.scorer else 0)
            yield max(1, int((retention.limit + 1 - held).min()))
