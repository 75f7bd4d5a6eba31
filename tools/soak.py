"""Interrupts a training job at random moments, and checks that it still ends with the same bits.

The job saves after every step and validates after every fifth, so many of the interruptions land
inside a save or a validation. They are kills and stop signals, to the launcher, to one rank, to all
ranks or to every process, and some come after the reader of the job's output has gone.
"""

import argparse
import os
import random
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

STEPS = 120
JOB = [
    "model.name=mlp",
    "model.dropout=0.1",
    "data.workers=1",
    f"train.max_steps={STEPS}",
    "train.log_every=1",
    "train.ema_decay=0.9",
    "train.val_every_steps=5",
    "checkpoint.every_steps=1",
    "checkpoint.keep=2",
]
SIGNALS = [signal.SIGKILL] * 3 + [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1]
STOPPED = 75


def descendants(pid: int) -> list[int]:
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, listing.read_text().split()):
            found += [child, *descendants(child)]
    return found


def outcome(folder: Path) -> list[object]:
    lines = (folder / "metrics.jsonl").read_text()
    weights = [(folder / part / "model.safetensors").read_bytes() for part in (".", "ema", "best")]
    return [*weights, re.findall(r'"split":"(\w+)","step":(\d+),"loss":([^,]+)', lines)]


def interrupt(launcher: int, number: signal.Signals, dice: random.Random) -> None:
    with suppress(OSError, ValueError):  # The job may have just finished.
        mpirun, *ranks = descendants(launcher)
        for pid in dice.choice(
            [[launcher], dice.sample(ranks, 1), ranks, [launcher, mpirun, *ranks]]
        ):
            os.kill(pid, number)


def attempt(command: list[str], dice: random.Random | None, step_seconds: float) -> str | None:
    """Runs the job and, given dice, interrupts it. Returns how, or None if it got to its end."""
    number = dice.choice(SIGNALS) if dice else None
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        assert job.stdout is not None
        output = ""
        if dice is not None and number is not None:
            # From the start-up table on: while it resumes, or some steps later.
            marker = dice.choice(["rank ", "step ", "step ", "step "])
            while (line := job.stdout.readline()) and not line.startswith(marker):
                output += line
            if number != signal.SIGKILL and dice.random() < 0.3:
                job.stdout.close()
            time.sleep(dice.uniform(0, 30 * step_seconds if marker == "step " else 0.1))
            interrupt(job.pid, number, dice)
        if not job.stdout.closed:
            output += job.stdout.read()
    if "damaged" in output or job.returncode == 2 or (number is None and job.returncode != 0):
        raise SystemExit(f"The job did not resume cleanly:\n{output}")
    status = Path(command[-1].removeprefix("output="), "run.json")
    finished = status.exists() and '"finished"' in status.read_text()
    if number is None or finished:
        return None
    if number != signal.SIGKILL and job.returncode != STOPPED:
        raise SystemExit(f"{number.name} ended the job with status {job.returncode}:\n{output}")
    return number.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interruptions", "--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", type=Path, default=Path("build/bin"))
    arguments = parser.parse_args()
    dice = random.Random(arguments.seed)

    def command(folder: Path) -> list[str]:
        launcher, trainer = (str(arguments.programs / name) for name in ("lockstep-run", "trainer"))
        return [launcher, "-n", "2", trainer, *JOB, f"output={folder}"]

    with tempfile.TemporaryDirectory() as scratch:
        whole = Path(scratch, "whole")
        attempt(command(whole), None, 0)
        times = re.findall(r'"step_ms":([^,]+)', (whole / "metrics.jsonl").read_text())
        step_seconds = sum(map(float, times)) / len(times) / 1000
        kinds: Counter[str] = Counter()
        in_saves = runs = 0
        while kinds.total() < arguments.interruptions:
            runs += 1
            folder = Path(scratch, str(runs))
            while kind := attempt(
                command(folder),
                dice if kinds.total() < arguments.interruptions else None,
                step_seconds,
            ):
                kinds[kind] += 1
                in_saves += any(folder.rglob("*.partial"))
            if outcome(folder) != outcome(whole):
                raise SystemExit(f"Run {runs} differs from the uninterrupted one.")
    print(", ".join(f"{count} × {kind}" for kind, count in kinds.most_common()))
    print(f"{in_saves} of them cut a write short. All {runs} runs ended bit for bit alike.")


if __name__ == "__main__":
    main()
