"""Writing a file so that it is either whole or untouched, and no more readable than before."""

import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse before the work what `replacing` would refuse after it."""
    with naming_failures(path):
        target, _ = _target(path)
        with tempfile.TemporaryFile(dir=target.parent, buffering=0) as file:
            file.write(b"\n")


@contextmanager
def naming_failures(path: str | os.PathLike[str]) -> Iterator[None]:
    """Add the file's name to an error, since that of a full disk names none."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a draft that replaces `path` once it is whole, with the permissions of the old file.

    A symbolic link stays a link, and the file that it points to is replaced.
    """
    with naming_failures(path):
        target, old = _target(path)
        draft = target.parent / f".{uuid.uuid4().hex}.part"
        try:
            with open(draft, "xb", opener=partial(os.open, mode=0o600 if old else 0o666)) as file:
                yield file
                file.flush()
                if old:
                    _copy_permissions(target, old, draft)
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            if draft.exists():
                draft.unlink()


def _target(path: str | os.PathLike[str]) -> tuple[Path, os.stat_result | None]:
    """Return the file behind any links, and its status if it exists."""
    old = None
    with suppress(FileNotFoundError):
        old = Path(path).stat()
    if old and not stat.S_ISREG(old.st_mode):
        kind = "a folder" if stat.S_ISDIR(old.st_mode) else "a device or a pipe"
        raise ValueError(f"cannot write {path}: it is {kind}")
    return Path(path).resolve(), old


def _copy_permissions(target: Path, old: os.stat_result, draft: Path) -> None:
    """Copy the owner, group, mode and access list. Only root may give a file to another owner."""
    new = draft.stat()
    if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
        try:
            os.chown(draft, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
        except OSError:  # the group's rights must not pass to another group
            draft.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)
            return
    shutil.copystat(target, draft)
    os.utime(draft)
