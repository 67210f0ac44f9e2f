"""Where policies written for the first release import the result of their `select` from."""

from explorer.record.detail import Selection

__all__ = ["Selection"]
