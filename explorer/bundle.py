"""Files that ship with the package: the sample texts and the dashboard's notebook."""

from pathlib import Path

from explorer import checks

_PACKAGE = Path(__file__).parent
# A wheel carries the files inside the package; a checkout has them beside it.
_ROOT = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent

DASHBOARD = _ROOT / "notebooks" / "dashboard.ipynb"
SAMPLES = {
    "story": "The tide clerk (story)",
    "essay": "How a canal climbs a hill (essay)",
    "code": "A seed library (Python)",
}


def sample_text(name: str = "story") -> str:
    """A bundled, model-written text: "story", "essay" or "code"."""
    checks.one_of("name", name, SAMPLES)
    return (_ROOT / "assets" / "samples" / f"{name}.txt").read_text(encoding="utf-8")
