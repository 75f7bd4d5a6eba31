"""Runs every linter. clang-tidy passes over files whose object is no newer than their last pass."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = "bench comm core data examples io launcher models nn tests trainer".split()


def succeeds(*command: object) -> bool:
    result = subprocess.run(list(map(str, command)), cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def sources(*suffixes: str) -> list[Path]:
    found = [path for name in FOLDERS for path in (ROOT / name).rglob("*")]
    return sorted(path for path in [*found, ROOT / "lockstep.h"] if path.suffix in suffixes)


def tidy(build: Path, source: Path, compiled: Path | None) -> bool:
    # Ninja rebuilds an object whenever its source or one of its headers changes.
    stamp = build / "tidy" / source.relative_to(ROOT)
    inputs = [source, ROOT / ".clang-tidy", *([compiled] if compiled else [])]
    if stamp.exists() and all(path.stat().st_mtime < stamp.stat().st_mtime for path in inputs):
        return True
    # A source of another configuration gets the flags of a neighbour, and every layer's headers.
    roots = [] if compiled else [f"--extra-arg=-I{root}" for root in (build / "include").iterdir()]
    if not succeeds("clang-tidy", "--quiet", "-p", build, *roots, source):
        return False
    stamp.parent.mkdir(parents=True, exist_ok=True)
    stamp.touch()
    return True


def main() -> None:
    build = Path(sys.argv[1])
    commands = json.loads((build / "compile_commands.json").read_text())
    objects = {Path(entry["file"]): build / entry["output"] for entry in commands}
    # nccl.cpp needs CUDA's headers, so only a CUDA build can check it.
    todo = [path for path in sources(".cpp") if path in objects or path.name != "nccl.cpp"]
    if names := sys.argv[2:]:
        todo = [path for path in todo if path.name in names]
    python = [sys.executable, "-m"]
    verdicts = [
        succeeds("clang-format", "--dry-run", "--Werror", *sources(".cpp", ".h", ".cu", ".inl")),
        succeeds(*python, "ruff", "check"),
        succeeds(*python, "ruff", "format", "--check"),
        succeeds(*python, "mypy"),
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts += pool.map(lambda path: tidy(build, path, objects.get(path)), todo)
    sys.exit(0 if all(verdicts) else "The linters found faults.")


if __name__ == "__main__":
    main()
