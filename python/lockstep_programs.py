"""Starts the programs that come with the package. It stands apart, so that it needs no torch."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn


def _folders(package: str) -> list[Path]:
    spec = find_spec(package)
    return [Path(each) for each in (spec and spec.submodule_search_locations) or []]


def _prepend(variable: str, folders: list[Path]) -> None:
    entries = [*map(str, folders), os.environ.get(variable)]
    os.environ[variable] = os.pathsep.join(filter(None, entries))


def start(name: str) -> NoReturn:
    """Becomes that program, with this Python and its PyTorch."""
    programs = _folders("lockstep")[0] / "bin"
    if not (programs / name).exists():
        sys.exit(
            f"This lockstep was built without {name}, since libraries that it needs were absent. "
            "`pip install -v` names them. Install those and build it again, or install a wheel."
        )
    os.environ.setdefault("LOCKSTEP_PYTHON", sys.executable)
    _prepend("PATH", [programs])
    libraries = [each / "lib" for each in _folders("torch")]
    libraries += [lib for each in _folders("nvidia") for lib in sorted(each.glob("*/lib"))]
    _prepend("LD_LIBRARY_PATH", libraries)
    os.execv(programs / name, [name, *sys.argv[1:]])


def run() -> NoReturn:
    start("lockstep-run")


def simulate() -> NoReturn:
    start("lockstep-simulate")


def trainer() -> NoReturn:
    start("trainer")
