"""The saved form of a run: a zip of one JSON file and .npy arrays. See docs/saved-runs.md."""

import io
import json
import os
import re
import zipfile
import zlib
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import IO, Any

import numpy as np

from explorer.record import migrations
from explorer.record.detail import Detail, Guesses, Selection
from explorer.record.files import replacing
from explorer.record.info import PolicyFacts, RunInfo, Speaker

FORMAT = "sink-explorer-trace"
VERSION = 2
_HEADER = "trace.json"
# "figures" is format 1's name for "numbers".
_ARRAY = re.compile(r"(numbers|figures|baselines|steps/\d+)/\w+\.npy")
# These cover the whole prompt, even if the run was saved from a step inside it.
_OF_PROMPT = {f"selection/{item.name}.npy" for item in fields(Selection)}
_MOST_EXPANSION = 200  # runs are stored uncompressed, but a user's tool may have zipped one again


@dataclass(frozen=True)
class Contents:
    info: RunInfo
    numbers: np.ndarray
    texts: list[str]
    labels: dict[int, str]
    details: dict[int, Detail]
    selection: Selection | None
    baselines: dict[str, np.ndarray]
    turns: list[tuple[int, int]]
    scored_after: dict[str, int]

    def header(self) -> dict[str, Any]:
        guesses = {index: asdict(d.guesses) for index, d in self.details.items() if d.guesses}
        return {
            "format": FORMAT,
            "version": VERSION,
            "info": asdict(self.info) | {"model": self.info.shared_name},
            "texts": self.texts,
            "labels": self.labels,
            "guesses": guesses,
            "turns": self.turns,
            "scored_after": self.scored_after,
        }

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {f"numbers/{name}": self.numbers[name] for name in self.numbers.dtype.names or ()}
        for index, detail in self.details.items():
            arrays |= {f"steps/{index}/{name}": part for name, part in detail.arrays().items()}
        if self.selection:
            arrays |= {f"selection/{name}": part for name, part in vars(self.selection).items()}
        return arrays | {f"baselines/{name}": losses for name, losses in self.baselines.items()}

    def equals(self, other: "Contents") -> bool:
        ours, theirs = self.arrays(), other.arrays()
        return (
            self.header() == other.header()
            and ours.keys() == theirs.keys()
            and all(np.array_equal(ours[name], theirs[name], equal_nan=True) for name in ours)
        )


def write(contents: Contents, file: IO[bytes]) -> None:
    arrays = contents.arrays()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_HEADER, json.dumps(contents.header() | {"arrays": len(arrays)}))
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def save(contents: Contents, path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        write(contents, file)


def is_run(start: bytes) -> bool:
    """Whether a file's first bytes are a saved run's. A zip names its first member at byte 30."""
    return start.startswith(b"PK") and start[30:].startswith(_HEADER.encode())


class _RefusedError(ValueError):
    """Already says what is wrong with the file."""


def load(source: str | os.PathLike[str] | IO[bytes]) -> Contents:
    with ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            try:
                source = stack.enter_context(Path(source).open("rb"))
            except OSError as error:
                raise ValueError(f"cannot read {source}: {error.strerror}") from error
        name = getattr(source, "name", "the file")
        began_well = is_run(source.read(64))
        try:
            return _read(source)
        except _RefusedError as error:
            raise ValueError(f"{name} {error}") from None
        except (
            *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, MemoryError),
            *(ValueError, LookupError, TypeError, AttributeError),
        ) as error:
            fault = "is cut off or damaged" if began_well else "is not a Sink Explorer run"
            raise ValueError(f"{name} {fault} ({error})") from error


def _read(file: IO[bytes]) -> Contents:
    size = file.seek(0, io.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > size * _MOST_EXPANSION:
            raise _RefusedError("unpacks to far more than a saved run does")
        header = json.loads(archive.read(_HEADER))
        if header.get("format") != FORMAT:
            raise _RefusedError("is not a Sink Explorer run")
        if header["version"] > VERSION:
            raise _RefusedError(
                f"was saved by a newer Sink Explorer (format {header['version']}; this one reads "
                f"up to {VERSION}). Upgrade to open it"
            )
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        _check_directory(members, header)
        folders: dict[str, dict[str, Any]] = {}
        for member in members:
            folder, _, name = member.filename.removesuffix(".npy").rpartition("/")
            array = np.load(io.BytesIO(archive.read(member)), allow_pickle=False)
            folders.setdefault(folder, {})[name] = array
    if header["version"] == 1:
        migrations.from_format_1(header, folders)
    return _assemble(header, folders)


def _check_directory(members: list[zipfile.ZipInfo], header: dict[str, Any]) -> None:
    """Before anything is unpacked. A zip has checksums for its members, but none for their list."""
    # No array has more than 16 bytes for each token and head, beside a few for each token.
    heads = header["info"]["layers"] * header["info"]["heads"]
    most = 4096 + len(header["texts"]) * (16 * heads + 32)
    for member in members:
        fits = member.file_size <= most and _ARRAY.fullmatch(member.filename)
        if not fits and member.filename not in _OF_PROMPT:
            raise _RefusedError(f"holds {member.filename}, which is no array of this run")
    if (found := len({member.filename for member in members})) != header["arrays"]:
        raise ValueError(f"it holds {found} of its {header['arrays']} arrays")


def _assemble(header: dict[str, Any], folders: dict[str, dict[str, Any]]) -> Contents:
    facts = header["info"]["policy_facts"]
    info = RunInfo(**header["info"] | {"policy_facts": facts and PolicyFacts(**facts)})
    texts = header["texts"]
    numbers = np.empty(len(texts), info.number_type())
    for name in numbers.dtype.names or ():
        _expect(name, folders["numbers"][name], numbers[name].shape)
        numbers[name] = folders["numbers"][name]
    labels = {int(token): label for token, label in header["labels"].items()}
    if not np.isin(np.append(numbers["likeliest_ids"], numbers["token_id"]), list(labels)).all():
        raise ValueError("some tokens have no label")
    details = {}
    steps = (int(name.removeprefix("steps/")) for name in folders if name.startswith("steps/"))
    for index in sorted(steps):
        guesses = header["guesses"].get(str(index))
        detail = Detail(**folders[f"steps/{index}"], guesses=guesses and Guesses(**guesses))
        _expect("normalizer", detail.normalizer, (info.layers, info.heads))
        _expect("logits", detail.logits, (info.layers, info.heads, detail.origins.shape[2]))
        _expect("positions", detail.positions, detail.origins.shape)
        if not detail.origins.max() == index < len(texts):
            raise ValueError(f"step {index} does not belong to this run")
        details[index] = detail
    selection = Selection(**folders["selection"]) if "selection" in folders else None
    baselines = folders.get("baselines", {})
    for name, losses in baselines.items():
        _expect(name, losses, (min(losses.size, len(texts)),))
    turns = [(int(start), int(Speaker(who))) for start, who in header.get("turns", [])]
    events = {name: int(step) for name, step in header.get("scored_after", {}).items()}
    return Contents(info, numbers, texts, labels, details, selection, baselines, turns, events)


def _expect(name: str, array: np.ndarray, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, not {shape}")
