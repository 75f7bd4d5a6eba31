"""The memory of a language model under each sharding, and its step against FSDP2."""

import json
import math
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import inputs
from measure import Command, Setup, number, ours, peer, run, table, times


def train(folder: Path, ranks: int, sharding: str, steps: int) -> Command:
    shutil.rmtree(folder / "output", ignore_errors=True)
    settings = f"train.sharding={sharding} train.max_steps={steps} train.batch_size={ranks}"
    return ours(ranks, "trainer", folder / "job.yaml", f"output={folder}/output", *settings.split())


def memory(folder: Path) -> str:
    # A bare rank is one that trains a model of next to nothing.
    tiny = ["model.name=mlp", "model.hidden=[1]", "train.epochs=1", f"output={folder}/bare"]
    bare = run(ours(4, "trainer", *tiny), True)["pss_mib"]
    check = ours(4, "trainer", "check", folder / "job.yaml", "train.batch_size=4")
    estimates = subprocess.check_output(list(map(str, check)), text=True)
    peaks = {
        name: run(train(folder, 4, name, 3), True)["pss_mib"] - bare
        for name in ("none", "optimizer", "full")
    }
    rows = []
    for name, peak in peaks.items():
        estimate = float(re.findall(rf"^{name} .* (\d+)$", estimates, re.MULTILINE)[0])
        rows.append(
            {
                "sharding": name,
                "peak PSS above a bare rank, MiB": number(peak),
                "of none": times(peak / peaks["none"]),
                "`trainer check`'s estimate": f"{estimate:.0f} ({estimate / peak - 1:+.0%})",
            }
        )
    return table(rows)


def speed(folder: Path, rounds: int) -> str:
    our_times, their_times = [], []
    for _ in range(rounds):
        run(train(folder, 2, "full", 6))
        lines = list(map(json.loads, (folder / "output/metrics.jsonl").read_text().splitlines()))
        theirs = run(peer(2, "fsdp", folder))
        if not math.isclose(lines[-1]["loss"], theirs["loss"], rel_tol=1e-3):
            raise SystemExit("lockstep and FSDP2 end at different losses.")
        our_times.append(statistics.median(line["step_ms"] for line in lines[1:]))
        their_times.append(theirs["step_ms"])
    step, fsdp = statistics.median(our_times), statistics.median(their_times)
    return (
        f"On 2 ranks a step takes {step:.0f} ms with `full`, and {fsdp:.0f} ms with FSDP2: "
        f"{times(fsdp / step)}.\n"
    )


def sharding(setup: Setup) -> str:
    folder = inputs.language_model(setup.scratch / "language")
    return f"{memory(folder)}\n{speed(folder, setup.rounds)}"
