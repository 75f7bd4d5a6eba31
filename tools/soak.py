"""Kills a training job at random moments, and checks that it still ends with the same bits.

The job saves after every step, so many of the kills land inside a save.
"""

import argparse
import os
import random
import re
import signal
import subprocess
import tempfile
import time
from pathlib import Path

STEPS = 120
JOB = [
    "model.name=mlp",
    "model.dropout=0.1",
    "data.workers=1",
    f"train.max_steps={STEPS}",
    "train.log_every=1",
    "train.ema_decay=0.9",
    "checkpoint.every_steps=1",
    "checkpoint.keep=2",
]


def descendants(pid: int) -> list[int]:
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, listing.read_text().split()):
            found += [child, *descendants(child)]
    return found


def outcome(folder: Path) -> tuple[bytes, bytes, list[tuple[str, str]]]:
    lines = (folder / "metrics.jsonl").read_text()
    return (
        (folder / "model.safetensors").read_bytes(),
        (folder / "ema/model.safetensors").read_bytes(),
        re.findall(r'"step":(\d+),"loss":([^,]+)', lines),
    )


def attempt(command: list[str], dice: random.Random | None, step_seconds: float) -> bool:
    """Runs the job and, given dice, kills one rank or all. Returns whether it got to its end."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        assert job.stdout is not None
        output = ""
        if dice is not None:
            # From the start-up table on: while it resumes, or some steps later.
            marker = dice.choice(["rank ", "step ", "step ", "step "])
            while (line := job.stdout.readline()) and not line.startswith(marker):
                output += line
            time.sleep(dice.uniform(0, 30 * step_seconds if marker == "step " else 0.1))
            try:
                ranks = descendants(job.pid)[1:]  # the first is mpirun
                for rank in ranks if dice.random() < 0.5 else dice.sample(ranks, 1):
                    os.kill(rank, signal.SIGKILL)
            except (OSError, ValueError):
                pass  # It has just finished.
        output += job.stdout.read()
    if "damaged" in output or job.returncode == 2 or (dice is None and job.returncode != 0):
        raise SystemExit(f"The job did not resume cleanly:\n{output}")
    return job.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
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
        kills = in_saves = runs = 0
        while kills < arguments.kills:
            runs += 1
            folder = Path(scratch, str(runs))
            while not attempt(
                command(folder), dice if kills < arguments.kills else None, step_seconds
            ):
                kills += 1
                in_saves += any(folder.rglob("*.partial"))
            if outcome(folder) != outcome(whole):
                raise SystemExit(f"Run {runs} differs from the uninterrupted one.")
    print(
        f"{kills} kills, {in_saves} of them inside a save; all {runs} runs ended bit for bit alike."
    )


if __name__ == "__main__":
    main()
