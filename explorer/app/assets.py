"""The browser's code. The ES modules in static/ are joined here, so that no build is needed."""

import re
from importlib.resources import files
from pathlib import Path

STATIC = Path(__file__).parent / "static"
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)


def script(entry: str) -> str:
    """`entry` after all that it imports. The modules share one scope, so names must be unique."""
    sources: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in sources:
            source = (STATIC / name).read_text(encoding="utf-8")
            for imported in _IMPORT.findall(source):
                add(imported)
            sources[name] = re.sub(r"(?m)^export (?!default)", "", _IMPORT.sub("", source))

    add(entry)
    return "\n".join(sources.values())


def stylesheet() -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in sorted(STATIC.glob("*.css")))


def plotly_js() -> bytes:
    return (files("plotly") / "package_data" / "plotly.min.js").read_bytes()
