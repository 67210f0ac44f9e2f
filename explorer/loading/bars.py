"""Progress as text. In a notebook the usual bars are widgets, which break without their kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import constants
from huggingface_hub.utils import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)
from tqdm import tqdm
from transformers.utils import logging

# Switching all bars off at once would forget the user's choices for single groups.
_DOWNLOADS = ("huggingface_hub.http_get", "huggingface_hub.xet_get")
_DELAY = 1  # seconds: what is quicker prints nothing


class DownloadBar(tqdm):
    """For `tqdm_class`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)  # which older versions of huggingface_hub pass
        hidden = are_progress_bars_disabled("huggingface_hub")
        # Shards have several bars. They share a line, since a notebook cannot move the cursor up.
        options |= {"delay": _DELAY, "disable": hidden, "position": 0}
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.format_dict["elapsed"] >= _DELAY:  # `refresh` would not wait
            super().display(msg, pos)


@contextmanager
def hub_bars_hidden() -> Iterator[None]:
    """For the small files that transformers and peft fetch with no way to give a `tqdm_class`."""
    forced = constants.HF_HUB_DISABLE_PROGRESS_BARS is not None
    groups = [each for each in _DOWNLOADS if not forced and not are_progress_bars_disabled(each)]
    for group in groups:
        disable_progress_bars(group)
    try:
        yield
    finally:
        for group in groups:
            enable_progress_bars(group)


@contextmanager
def transformers_bars_as_text() -> Iterator[None]:
    """The hook is global, so only one thread at a time may be in here."""

    def hook(factory: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if logging.is_progress_bar_enabled():
            factory, options = tqdm, {"delay": _DELAY} | options
        return users(factory, args, options) if users else factory(*args, **options)

    users = logging.set_tqdm_hook(hook)
    try:
        yield
    finally:
        logging.set_tqdm_hook(users)
