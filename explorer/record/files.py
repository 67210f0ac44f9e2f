"""Writing a file so that it is either whole or untouched."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse before the work what `replacing` would refuse after it."""
    if Path(path).is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    with naming_failures(path), tempfile.TemporaryFile(dir=Path(path).parent, buffering=0) as file:
        file.write(b"\n")


@contextmanager
def naming_failures(path: str | os.PathLike[str]) -> Iterator[None]:
    """A full disk's error names no file."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    target = Path(path)
    draft = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        with naming_failures(target):
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    finally:
        if draft.exists():
            draft.unlink()
