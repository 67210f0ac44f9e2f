"""Ways of choosing tokens. Listing one in DECODERS puts it in the page and the tests."""

from explorer.decoders.base import Decoder
from explorer.decoders.contrastive import Contrastive
from explorer.decoders.greedy import Greedy
from explorer.decoders.lookahead import Lookahead
from explorer.decoders.sample import Sample

DECODERS: dict[str, type[Decoder]] = {
    decoder.__name__: decoder for decoder in (Greedy, Sample, Contrastive, Lookahead)
}

__all__ = ["DECODERS", "Decoder"]
