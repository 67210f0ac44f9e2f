"""What a scorer is shown of one layer."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class View(Protocol):
    """Exactly the living keys, oldest first and the newest token's last.

    Tensors lie on the layer's device, are float32 but for `origins`, and are made when first
    asked for. *Groups* are key-value heads.
    """

    layer: int  # its number in the model
    owner: int  # after a prompt: its place among the layers that own keys

    @property
    def index(self) -> int:
        """The newest token's stream index. A built-in policy gets a tensor in a CUDA graph."""

    @property
    def origins(self) -> "Tensor":
        """[groups, keys]: stream indices."""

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
    def attention(self) -> "Tensor":
        """[groups, heads of a group, keys]: the newest token's.

        After a prompt, it is summed over the last `protected` tokens, and at least one.
        """

    @property
    def previous(self) -> "Tensor":
        """[groups, keys]: the last scores; 0 for a new key."""

    @property
    def query_totals(self) -> "Tensor":
        """After a prompt: the sum of what the policy's `query_total` gave for its chunks."""

    def mean_rotation(self, start: int, count: int) -> "Tensor":
        """[channels, channels]: the mean rotation matrix of `count` positions from `start`."""
