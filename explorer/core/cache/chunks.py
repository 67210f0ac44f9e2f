"""How many tokens are read in one pass."""

from explorer.core.cache import memory
from explorer.core.cache.cache import Cache

# With the attention's weights, and without. A processor's own caches favour short chunks.
_LONGEST = {"cpu": (128, 512), "mps": (128, 512), "cuda": (512, 4096)}
_CPU_BYTES = 128e6  # for the weights of one chunk
_SHARE = 0.25  # of the free memory


def longest(cache: Cache, fused: bool, recorded: bool = False, logits: int = 0) -> int:
    """`recorded`: all attention is kept. `logits` are those of a token, or 0 if none are needed."""
    if (anatomy := cache.anatomy).reads_singly:
        return 1
    first, tables = anatomy.layers[0], cache.tables
    devices = {layer.device for layer in anatomy.layers}
    budget = _SHARE * min(map(memory.free_memory, devices))
    on_cpu, expires = first.device.type == "cpu", any(table.expires for table in tables)
    with_weights, without = _LONGEST.get(first.device.type, _LONGEST["cpu"])

    # Every layer's queries, keys and values are kept, beside the workings of one.
    width = anatomy.heads * max(layer.key_channels for layer in anatomy.layers)
    token_bytes = width * (3 * anatomy.dtype.itemsize * len(anatomy.layers) + 96) + 8 * logits
    if not fused:
        size, pair_bytes = (
            with_weights,
            4 * anatomy.heads * (len(anatomy.layers) if recorded else 4),
        )
        if on_cpu:
            budget, token_bytes = min(budget, _CPU_BYTES), 0
        else:
            pair_bytes *= 2 if recorded else 1  # they are copied once more, to be sent
    elif cache.held or expires or (on_cpu and logits):
        # A key is multiplied with the whole chunk even if it has expired for most of it.
        size = with_weights if expires else without
        pair_bytes = 32 * sum(
            1 if table.alike else anatomy.groups for table in tables
        )  # for the masks
    else:  # a first chunk is plainly causal, and needs no mask
        return max(1, int(budget // token_bytes))
    return max(1, min(size, int(budget // (token_bytes + pair_bytes * (cache.held + size)))))
