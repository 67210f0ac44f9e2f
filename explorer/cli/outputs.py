"""Keeps a command from writing over what it reads."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from explorer.studies.given import files_in


def refuse_overwriting(outputs: Sequence[Path], inputs: Iterable[Path | None]) -> None:
    """Refuse an output that is an input under any name, or that lies in a folder of inputs."""
    for given in filter(None, inputs):
        files = files_in(given)
        for output in outputs:
            if same := next((file for file in files if _same(output, file)), None):
                raise ValueError(f"cannot write {output}: that would overwrite the input {same}")
            if any(_same(folder, given) for folder in output.resolve().parents):
                raise ValueError(
                    f"cannot write {output}: every file in {given} is read as input; choose a "
                    "place outside it"
                )


def model_files(model: str) -> list[Path]:
    """Return the files of a model that is given as a folder. A CSV there is no part of it."""
    inside = Path(model).iterdir() if Path(model).is_dir() else []
    return [file for file in inside if file.is_file() and file.suffix.lower() != ".csv"]


def _same(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and one.samefile(other)
