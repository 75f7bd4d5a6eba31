"""The time and the memory that reading chats takes, for inputs at which those could grow."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from measure import HERE, Setup, number, table


def chat(question: str, answer: str, turns: int = 1) -> dict[str, Any]:
    pair = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"messages": pair * turns}


def ids(rows: int) -> list[dict[str, Any]]:
    return [{"input_ids": [7] * 1000, "labels": [7] * 1000}] * rows


SHORT, TOO_LONG, CUT = chat("q" * 50, "a" * 50), chat("q" * 3000, "a"), ["data.max_length=256"]
# The rows, the keys, and the exit status that is right.
INPUTS: dict[str, tuple[list[dict[str, Any]], list[str], int]] = {
    "one short chat": ([SHORT], [], 0),
    "10,000 short chats": ([SHORT] * 10_000, [], 0),
    "80 chats of 10 answers": ([chat("q" * 40, "a" * 40, 10)] * 80, CUT, 0),
    "one chat of 800 answers": ([chat("q" * 40, "a" * 40, 800)], CUT, 0),
    "a row of 1 MB, cut": ([{"text": "lorem " * 166_666}], CUT, 0),
    "a row of 4 MB, refused": ([{"text": "lorem " * 666_666}], CUT, 2),
    "40,000 chats after one that is too long, refused": ([TOO_LONG] + [SHORT] * 40_000, [], 2),
    "ids of 1,000 tokens": (ids(1), [], 0),
    "ids of 20,000,000 tokens": (ids(20_000), [], 0),
}
MAKE_MODEL = "import language, sys; language.make_model(sys.argv[1], 'llama')"
# A child's peak starts at its parent's size, so a small Python stands between.
MEASURE = """import resource, subprocess, sys
status = subprocess.run(sys.argv[1:], capture_output=True).returncode
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(status, usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10)
"""


def input_row(folder: Path, name: str) -> dict[str, object]:
    rows, keys, wanted = INPUTS[name]
    with (folder / "rows.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    job = [f"model.weights={folder}/base", f"data.train={folder}/rows.jsonl", *keys]
    status, seconds, peak = subprocess.check_output(
        [sys.executable, "-c", MEASURE, "trainer", "check", HERE.parent / "configs/sft.yaml", *job],
        env=os.environ | {"LOCKSTEP_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"},
        text=True,
    ).split()
    if int(status) != wanted:
        raise SystemExit(f"{name}: the trainer did not end with status {wanted}")
    return {"input": name, "CPU seconds": number(float(seconds)), "peak MiB": peak}


def chats(setup: Setup) -> str:
    folder = setup.scratch / "chats"
    support = HERE.parent / "tests/support"
    subprocess.run([sys.executable, "-c", MAKE_MODEL, folder / "base"], cwd=support, check=True)
    return table([input_row(folder, name) for name in INPUTS])
