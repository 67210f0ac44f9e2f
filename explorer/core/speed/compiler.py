"""Compiles exported programs in a process of its own, and keeps the results on disk.

That process runs this file. It imports nothing of ours, and never sees a weight or a token.
"""

import hashlib
import platform
import subprocess
import sys
import weakref
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch

_SETTINGS = {"cpp.dynamic_threads": True, "compile_threads": 1}
_FAILED = "Compiling failed:"


class Compilation:
    """A process that compiles programs. It is stopped if this is dropped, or when Python ends."""

    def __init__(self, programs: list[Any], quietly: bool) -> None:
        """If it is to work `quietly`, it takes only the processor time that nobody else wants."""
        home = Path(torch.hub.get_dir(), "sink-explorer")
        home.mkdir(parents=True, exist_ok=True)
        self._packages = [home / f"{_name_of(each)}.pt2" for each in programs]
        self._process: subprocess.Popen[bytes] | None = None
        missing = {
            path: x for path, x in zip(self._packages, programs, strict=True) if not path.exists()
        }
        if missing:
            self._scratch = TemporaryDirectory(dir=home)
            for path, program in missing.items():
                program.example_inputs = None
                torch.export.save(program, Path(self._scratch.name, path.name))
            with Path(self._scratch.name, "log").open("wb") as log:
                command = [sys.executable, "-P", __file__, self._scratch.name, str(int(quietly))]
                self._process = subprocess.Popen(command, stdout=log, stderr=log)
            weakref.finalize(self, _stop, self._process, self._scratch)

    def result(self, wait: bool) -> list[Any] | None:
        """Return for each program a function of a list of tensors, or None if not yet ready."""
        if self._process:
            if (status := self._process.wait() if wait else self._process.poll()) is None:
                return None
            if status:
                log = Path(self._scratch.name, "log").read_text("utf-8", "replace")
                raise RuntimeError(log.rpartition(_FAILED)[2].strip())
        load = torch._inductor.aoti_load_package
        return [load(str(path), run_single_threaded=True).loader.run for path in self._packages]


def _name_of(program: Any) -> str:
    """Return a digest of a program and of this machine, for whose processor its code is made."""
    shapes = [str(node.meta.get("val")) for node in program.graph.nodes if node.op == "placeholder"]
    machine = platform.node(), torch.backends.cpu.get_cpu_capability(), torch.__version__
    return hashlib.sha256(repr((program.graph_module.code, shapes, machine)).encode()).hexdigest()


def _stop(process: "subprocess.Popen[bytes]", scratch: TemporaryDirectory[str]) -> None:
    process.kill()
    process.wait()
    scratch.cleanup()


def _compile_all(scratch: Path) -> None:
    for path in list(scratch.glob("*.pt2")):
        program = torch.export.load(path)
        given = (node.meta["val"] for node in program.graph.nodes if node.op == "placeholder")
        examples = (torch.empty([_example(n) for n in x.shape], dtype=x.dtype) for x in given)
        program.example_inputs = tuple(examples), {}
        package = str(path.with_suffix(".compiled.pt2"))
        torch._inductor.aoti_compile_and_package(
            program, package_path=package, inductor_configs=dict(_SETTINGS)
        )
        Path(package).replace(scratch.parent / path.name)


def _example(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint or 1025


if __name__ == "__main__":
    if sys.argv[2] == "1":
        psutil.Process().nice(getattr(psutil, "IDLE_PRIORITY_CLASS", 19))
    try:
        _compile_all(Path(sys.argv[1]))
    except Exception as error:
        sys.exit(f"{_FAILED} {error}")
