"""Runs the two sides in turn, and collects the figures that they print."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

Command = Sequence[object]
Figures = dict[str, float]
HERE = Path(__file__).resolve().parent
BUILD = Path(shutil.which("lockstep-run") or HERE.parent / "build/bin/lockstep-run").parents[1]


@dataclass
class Setup:
    """What every benchmark is given."""

    scratch: Path
    rounds: int
    compiles: bool
    # For the chart: each model's speed against the peer, and its limit.
    ratios: dict[str, tuple[float, float]] = field(default_factory=dict)


def ours(ranks: int, *command: object) -> Command:
    return ["lockstep-run", "-n", ranks, *command]


def peer(ranks: int, *arguments: object) -> Command:
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
    ]
    return [sys.executable, *launcher, HERE / "peer.py", *arguments]


def largest_pss(pid: int) -> float:
    """In MiB, among the processes at the leaves under this one: the ranks."""
    with suppress(OSError, IndexError):
        listings = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for listing in listings for child in listing.read_text().split()]
        if children:
            return max(map(largest_pss, children))
        return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024
    return 0


def run(command: Command, watch_memory: bool = False) -> Figures:
    """With one thread a rank. Watching memory takes time, so it gets runs of its own."""
    figures: Figures = {"pss_mib": 0}
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env={"OMP_NUM_THREADS": "1"} | dict(os.environ),
        )

        def watch() -> None:
            while watch_memory and process.poll() is None:
                figures["pss_mib"] = max(figures["pss_mib"], largest_pss(process.pid))
                time.sleep(0.01)

        watcher = threading.Thread(target=watch)
        watcher.start()
        for line in process.stdout or []:
            if line.startswith("result "):
                _, name, value = line.split()
                figures[name] = (
                    time.perf_counter() - started if name == "first_step" else float(value)
                )
        status = process.wait()
        watcher.join()
        errors.seek(0)
        if status != 0:
            raise RuntimeError(f"{command} failed:\n{errors.read()[-20000:]}")
    return figures


class Rounds:
    """The figures of several commands over interleaved rounds."""

    def __init__(self, rounds: int, watch_memory: bool = False, **commands: Command) -> None:
        self.runs = [
            {side: run(c, watch_memory) for side, c in commands.items()} for _ in range(rounds)
        ]

    def median(self, side: str, name: str) -> float:
        return statistics.median(each[side][name] for each in self.runs)

    def show(self, side: str, name: str, scale: float = 1) -> str:
        """The median, and half the range as a part of it."""
        values = [each[side][name] for each in self.runs]
        middle = statistics.median(values)
        spread = f" ±{50 * (max(values) - min(values)) / middle:.0f}%" if len(values) > 1 else ""
        return number(middle * scale) + spread


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def table(rows: Sequence[Mapping[str, object]]) -> str:
    """Markdown, with the first row's keys as the heading."""
    rule = ["---"] + ["--:"] * (len(rows[0]) - 1)
    lines: list[Iterable[object]] = [rows[0].keys(), rule, *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def times(ratio: float) -> str:
    return f"**{ratio:.2f}×**"
