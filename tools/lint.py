"""Runs every linter. clang-tidy passes over files whose object is no newer than their last pass.

usage: lint.py BUILD [FILE…]       with file names, clang-tidy checks only those
       lint.py BUILD --cuda-only   clang-tidy checks only the files that need a CUDA build
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SETTINGS = ROOT / ".clang-tidy"
LAYERS = ["launcher", "comm", "io", "ops", "nn", "core", "data", "models", "trainer", "simulator"]
FOLDERS = [*LAYERS, "python", "bench", "examples", "tests"]


def succeeds(*command: object) -> bool:
    result = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def sources(*suffixes: str) -> list[Path]:
    found = [path for name in FOLDERS for path in (ROOT / name).rglob("*")]
    # What was frozen with a release is never edited, so no later rule applies to it.
    found = [path for path in found if ROOT / "tests/compat" not in path.parent.parents]
    return sorted(path for path in [*found, *ROOT.glob("*.h")] if path.suffix in suffixes)


def tidy(build: Path, unit: Path, compiled: Path | None) -> bool:
    # Ninja rebuilds an object whenever its source or one of its headers changes.
    stamp = build / "tidy" / unit.relative_to("/")
    inputs = [unit, SETTINGS, *([compiled] if compiled else [])]
    if stamp.exists() and all(path.stat().st_mtime < stamp.stat().st_mtime for path in inputs):
        return True
    # A source of another configuration gets the flags of a neighbour, and every layer's headers.
    roots = [] if compiled else [f"--extra-arg=-I{root}" for root in (build / "include").iterdir()]
    if not succeeds(
        "clang-tidy", "--quiet", f"--config-file={SETTINGS}", "-p", build, *roots, unit
    ):
        return False
    stamp.parent.mkdir(parents=True, exist_ok=True)
    stamp.touch()
    return True


def needs_cuda(source: Path) -> bool:
    """Whether it includes CUDA's headers, which only a CUDA build can check."""
    return (
        source.name in ("nccl.cpp", "capture.cpp") or "simulator" in source.relative_to(ROOT).parts
    )


def units(build: Path, cuda_only: bool) -> dict[Path, Path | None]:
    """Translation units that cover every source, each with its object if this build has one."""
    commands = json.loads((build / "compile_commands.json").read_text())
    objects = {Path(entry["file"]): build / entry["output"] for entry in commands}
    found: dict[Path, Path | None] = {}
    for source in sources(".cpp"):
        bundles = (
            u for u in objects if u.parent.name == "Unity" and f'"{source}"' in u.read_text()
        )
        unit = next(bundles, source)
        if (needs_cuda(source) and unit in objects) or not (needs_cuda(source) or cuda_only):
            found[unit] = objects.get(unit)
    return found


def main() -> None:
    build, names = Path(sys.argv[1]).resolve(), sys.argv[2:]
    cuda_only = names == ["--cuda-only"]
    chosen = units(build, cuda_only)
    if names and not cuda_only:
        chosen = {unit: made for unit, made in chosen.items() if unit.name in names}
    python = [sys.executable, "-m"]
    verdicts = [
        len(chosen) > 0,
        succeeds(
            "clang-format", "--dry-run", "--Werror", *sources(".cpp", ".h", ".cu", ".cuh", ".inl")
        ),
        succeeds(*python, "ruff", "check"),
        succeeds(*python, "ruff", "format", "--check"),
        succeeds(*python, "mypy"),
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts += pool.map(lambda unit: tidy(build, unit, chosen[unit]), chosen)
    sys.exit(0 if all(verdicts) else "The linters found faults.")


if __name__ == "__main__":
    main()
