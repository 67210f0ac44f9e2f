"""What a scorer is shown of one layer."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class View(Protocol):
    """Exactly the living keys, oldest first and the newest token's last.

    Tensors lie on the layer's device, are float32 but for indices, and are made when first
    asked for. *Groups* are key-value heads.
    """

    layer: int  # its number in the model
    owner: int  # its index among the layers that own keys
    groups: tuple[int, ...]  # which of the layer's key-value heads it holds

    @property
    def index(self) -> int:
        """The newest token's stream index. A built-in policy gets a tensor in a CUDA graph."""

    @property
    def origins(self) -> "Tensor":
        """[groups, keys]: stream indices."""

    @property
    def token_ids(self) -> "Tensor":
        """[groups, keys]"""

    @property
    def keys(self) -> "Tensor":
        """[groups, keys, channels], rotated."""

    @property
    def unrotated_keys(self) -> "Tensor":
        """[groups, keys, channels]"""

    @property
    def values(self) -> "Tensor":
        """[groups, keys, channels]"""

    @property
    def queries(self) -> "Tensor":
        """[groups, heads of a group, channels]: the newest token's, rotated."""

    @property
    def recent_queries(self) -> "Tensor":
        """[groups, heads of a group, the last `protected` tokens or one, channels], rotated."""

    @property
    def attention(self) -> "Tensor":
        """[groups, heads of a group, keys]: the newest token's.

        After a prompt or a period, it is summed over the last `protected` tokens, and at least one.
        Under KVzip, it is the most that any token of the prompt's repetition gave.
        """

    @property
    def previous(self) -> "Tensor":
        """[groups, keys]: the last scores; 0 for a new key."""

    @property
    def query_totals(self) -> "Tensor":
        """The sum of what `query_total` gave for the calibration text, or else for the prompt."""

    @property
    def partners(self) -> "Tensor":
        """[channels]: the channel that each is rotated with, or itself if it stands still."""

    def mean_rotation(self, positions: Iterable[int]) -> "Tensor":
        """[channels, channels]: the mean of the matrices that rotate a query to `positions`."""
