"""Ways of choosing tokens. Listing one in DECODERS puts it in the page and the tests."""

from explorer.core.decoders.base import Decoder
from explorer.core.decoders.contrastive import Contrastive
from explorer.core.decoders.greedy import Greedy
from explorer.core.decoders.lookahead import Lookahead
from explorer.core.decoders.sample import Sample

DECODERS: dict[str, type[Decoder]] = {
    decoder.__name__: decoder for decoder in (Greedy, Sample, Contrastive, Lookahead)
}

__all__ = ["DECODERS", "Decoder"]
