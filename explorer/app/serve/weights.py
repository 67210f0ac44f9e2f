"""Downloads a model's weights in a thread, since a download over Xet cannot be interrupted."""

import io
import json
import re
import threading
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download
from tqdm import tqdm

from explorer.app.state.worker import Report
from explorer.loading.faults import INDEX
from explorer.loading.finding import Source
from explorer.words import size_text

_RUNNING: dict[str, "_Download"] = {}  # so that a model that is chosen again shows its progress


class _UnwantedError(Exception):
    pass


class _Download(threading.Thread):
    def __init__(self, source: Source) -> None:
        super().__init__(name="sink-explorer-download", daemon=True)
        self._source, self.wanted, self.has_safetensors = source, True, False
        self.received = self.total = 0  # bytes of all files; a total of 0 is not known yet
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            self.has_safetensors = bool(self._fetch("model.safetensors")) or self._fetch_shards()
        except Exception as error:
            self.error = error

    def _fetch_shards(self) -> bool:
        if (index := self._fetch(INDEX)) is None:
            return False
        listed = json.loads(index.read_bytes())
        shards, done = sorted(set(listed["weight_map"].values())), 0
        self.total = listed.get("metadata", {}).get("total_size", 0)
        if not all(re.fullmatch(r"[\w.-]+\.safetensors", shard) for shard in shards):
            return False
        for shard in shards:
            done += file.stat().st_size if (file := self._fetch(shard, done)) else 0
        return True

    def _fetch(self, file: str, done: int = 0) -> Path | None:
        download = self

        class Bar(tqdm):
            """Xet makes two for a file, of bytes received and of bytes written."""

            def __init__(self, total: int | None = None, initial: int = 0, **_: Any) -> None:
                super().__init__(total=total, initial=initial, file=io.StringIO())

            def update(self, n: float | None = 1) -> None:
                super().update(n or 0)
                if file != INDEX:
                    download.received = max(download.received, done + int(self.n))
                    download.total = max(download.total, done + int(self.total or 0))
                # Raising stops plain HTTP. Xet calls from its own threads, and finishes the file.
                if not download.wanted and threading.current_thread() is download:
                    raise _UnwantedError

        if not self.wanted:
            raise _UnwantedError
        source = self._source
        try:
            return Path(hf_hub_download(source.name, file, tqdm_class=Bar, **source.options))
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError) and not source.is_offline:
                raise ConnectionError("huggingface.co cannot be reached") from error
            return None


def download_weights(source: Source, report: Report) -> bool:
    """Whether it has safetensors weights. If `report` raises, the wait ends at once."""
    download = _RUNNING.get(source.name)
    if download is None or not download.is_alive():
        download = _RUNNING[source.name] = _Download(source)
        download.start()
    download.wanted = running = True
    try:
        while running:
            download.join(0.1)
            running, received, total = download.is_alive(), download.received, download.total
            doing = f"Downloading {source.name}: {size_text(received)}"
            share = min(1, received / total) if total else None
            report(doing if received else f"Loading {source.name}", share)
    finally:
        download.wanted = False
    if isinstance(download.error, _UnwantedError):  # it was given up just before it was asked for
        return download_weights(source, report)
    if download.error:
        raise ValueError(f"cannot download {source.name}: {download.error}") from download.error
    return download.has_safetensors
