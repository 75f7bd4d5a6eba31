"""Interrupts training jobs at random moments, and checks that they still end with the same bits.

The jobs classify, segment and run GRPO. They save and validate often, so many interruptions land
inside a save or a validation. An interruption is one of these:

- a kill or a stop signal, to the launcher, to one rank, to all ranks or to every process, at times
  after the reader of the job's output has gone;
- an error: the data, the masks or the reward break under the running job;
- a full disk, as a limit on the size of the files of one rank or of all.
"""

import argparse
import json
import math
import os
import random
import re
import resource
import signal
import struct
import subprocess
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SIGNALS = ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"]
KINDS = ["SIGKILL"] * 4 + SIGNALS + ["error"] * 3 + ["full disk"] * 2
STOPPED = 75
MOST_STEPS_BETWEEN = 6
REWARD = """import pathlib

def score(completion_ids, **_):
    int(pathlib.Path(__file__).with_name("answer").read_text())
    return [sum(token % 2 for token in ids) for ids in completion_ids]
"""


@dataclass
class Job:
    folder: Path
    config: dict[str, Any]
    # The job fails once it reads one of these files and finds it empty.
    fragile: list[Path]


def write_tensors(path: Path, shapes: dict[str, list[int]], dice: random.Random) -> None:
    header, body = {}, b""
    for name, shape in shapes.items():
        count, is_labels = math.prod(shape), name == "labels"
        values = [index % 4 if is_labels else dice.gauss(0, 0.3) for index in range(count)]
        data = struct.pack(f"{count}{'q' if is_labels else 'f'}", *values)
        offsets = [len(body), len(body) + len(data)]
        dtype = "I64" if is_labels else "F32"
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        body += data
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("Q", len(text)) + text + body)


def write_png(path: Path, rows: list[bytes], channels: int) -> None:
    head = struct.pack(">IIBBxxx", len(rows[0]) // channels, len(rows), 8, channels - 1)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    chunks = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + head, b"IDAT" + pixels, b"IEND")
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def classify(folder: Path, dice: random.Random) -> Job:
    write_tensors(folder / "rows.safetensors", {"input": [40, 12], "labels": [40]}, dice)
    config = {
        "model": {"name": "mlp", "hidden": [64], "dropout": 0.1},
        "data": {"format": "tensors", "train": "rows.safetensors", "val": "rows.safetensors"},
        "train": {"batch_size": 16, "val_every_steps": 5},
        "checkpoint": {"every_steps": 1},
    }
    return Job(folder, config, [folder / "rows.safetensors"])


def segment(folder: Path, dice: random.Random) -> Job:
    for number in range(8):
        write_png(folder / f"set/images/{number}.png", [dice.randbytes(96) for _ in range(32)], 3)
        mask = [bytes([dice.randrange(3)] * 32) for _ in range(32)]
        write_png(folder / f"set/masks/{number}.png", mask, 1)
    model = {"name": "upernet", "width": 8, "depths": [1] * 4, "head_channels": 8, "num_classes": 3}
    config = {
        "task": "segment",
        "model": model,
        "data": {"train": "set", "val_fraction": 0.25, "image_size": 32},
        "train": {"batch_size": 6, "val_every_steps": 7},
        "checkpoint": {"every_steps": 4},
    }
    return Job(folder, config, sorted(folder.glob("set/masks/*"))[:3])


def grpo(folder: Path, dice: random.Random) -> Job:
    layer = {f"{name}_layernorm": [8] for name in ("input", "post_attention")}
    layer |= {f"self_attn.{name}_proj": [8, 8] for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": [8, 8] for name in ("gate", "up", "down")}
    shapes = {f"model.layers.0.{name}.weight": shape for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": [20, 8], "model.norm.weight": [8]}
    (folder / "base").mkdir()
    write_tensors(folder / "base/model.safetensors", shapes, dice)
    llama = {"model_type": "llama", "vocab_size": 20, "hidden_size": 8, "intermediate_size": 8}
    llama |= {"num_hidden_layers": 1, "num_attention_heads": 2, "eos_token_id": 19}
    (folder / "base/config.json").write_text(json.dumps(llama | {"tie_word_embeddings": True}))
    rows = (json.dumps({"prompt_ids": [1, token]}) + "\n" for token in range(8))
    (folder / "prompts.jsonl").write_text("".join(rows))
    (folder / "rewards.py").write_text(REWARD)
    (folder / "answer").write_text("42")
    config = {
        "task": "grpo",
        "model": {"name": "causal_lm", "weights": "base"},
        "data": {"train": "prompts.jsonl", "val_fraction": 0.25},
        "grpo": {"rewards": ["rewards.py:score"], "num_generations": 4, "max_new_tokens": 4},
        "train": {"batch_size": 2, "val_every_steps": 7},
        "optimizer": {"lr": 0.01},
        "checkpoint": {"every_steps": 4},
    }
    return Job(folder, config, [folder / "answer"])


# With its ranks, and its share of the interruptions. Starting a rank is most of the cost.
JOBS: list[tuple[Callable[[Path, random.Random], Job], int, float]] = [
    (classify, 2, 0.3),
    (classify, 1, 0.3),
    (segment, 2, 0.1),
    (segment, 1, 0.1),
    (grpo, 2, 0.1),
    (grpo, 1, 0.1),
]


def descendants(pid: int) -> list[int]:
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):  # That thread has just ended.
            for child in map(int, listing.read_text().split()):
                found += [child, *descendants(child)]
    return found


def logged(output: Path) -> list[tuple[str, str, str]]:
    with suppress(FileNotFoundError):
        lines = (output / "metrics.jsonl").read_text()
        return re.findall(r'"split":"(\w+)","step":(\d+),"loss":([^,]+),', lines)
    return []


def last_logged(output: Path) -> int:
    return max((int(step) for _, step, _ in logged(output)), default=0)


def last_saved(output: Path) -> int:
    return max((int(x.name[5:]) for x in output.glob("checkpoints/step-????????")), default=0)


def outcome(output: Path) -> list[object]:
    weights = [(output / part / "model.safetensors").read_bytes() for part in (".", "ema", "best")]
    return [*weights, logged(output)]


@contextmanager
def emptied(path: Path) -> Iterator[None]:
    contents = path.read_bytes()
    path.write_bytes(b"")
    yield
    path.write_bytes(contents)


def interrupt(launcher: int, kind: str, dice: random.Random) -> None:
    with suppress(OSError, ValueError):  # The job may have just finished.
        family = descendants(launcher)
        ranks = [pid for pid in family if Path(f"/proc/{pid}/comm").read_text() == "trainer\n"]
        if kind == "full disk":
            room = int(2 ** dice.uniform(0, 15))
            for pid in dice.choice([dice.sample(ranks, 1), ranks]):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (room, room))
        else:
            for pid in dice.choice([[launcher], dice.sample(ranks, 1), ranks, [launcher, *family]]):
                os.kill(pid, signal.Signals[kind])


def attempt(job: Job, command: list[str], output: Path, kind: str, dice: random.Random) -> bool:
    """Runs the job, with that kind of interruption if any. Returns whether it got to its end."""
    target = max(last_logged(output), last_saved(output)) + dice.randint(1, MOST_STEPS_BETWEEN)
    with (
        ExitStack() as damage,
        subprocess.Popen(
            [*command, f"output={output}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        ) as process,
    ):
        assert process.stdout is not None
        said = ""
        if kind:
            # From the start-up table on: while it resumes, or some steps later.
            while (line := process.stdout.readline()) and not line.startswith("rank "):
                said += line
            if kind == "error" or dice.random() < 0.8:
                while process.poll() is None and last_logged(output) < target:
                    time.sleep(0.005)
            if kind in SIGNALS and dice.random() < 0.3:
                process.stdout.close()
            time.sleep(dice.uniform(0, 0.01))
            if kind == "error":
                for path in job.fragile:
                    damage.enter_context(emptied(path))
            else:
                interrupt(process.pid, kind, dice)
        if not process.stdout.closed:
            said += process.stdout.read()

    status, summary = process.returncode, output / "run.json"
    if re.search(r"checkpoint .* is damaged", said):
        raise SystemExit(f"The job did not resume cleanly:\n{said}")
    if summary.exists() and json.loads(summary.read_text())["status"] == "finished":
        return True
    expected = {"": [0], "SIGKILL": [status], "error": [1, 2], "full disk": [1]}
    if status not in expected.get(kind, [STOPPED]):
        raise SystemExit(f"After {kind or 'no interruption'}, the status is {status}:\n{said}")
    if (kind == "error" or "and saved" in said) and last_saved(output) < last_logged(output):
        raise SystemExit(f"After {kind}, step {last_logged(output)} is not saved:\n{said}")
    return False


def soak(job: Job, launch: list[str], count: int, dice: random.Random) -> Counter[str]:
    """Interrupts runs of the job so many times. Counts each kind, and the runs."""
    job.config["train"] |= {"max_steps": min(10 + 8 * count, 200), "log_every": 1}
    job.config["train"]["ema_decay"] = 0.9
    job.config["checkpoint"]["keep"] = 2
    (job.folder / "job.yaml").write_text(json.dumps(job.config))
    command = [*launch, str(job.folder / "job.yaml")]
    attempt(job, command, job.folder / "whole", "", dice)
    tally: Counter[str] = Counter()
    # Even the shortest soak has an error in each job.
    kinds = ["error", *dice.choices(KINDS, k=count - 1)]
    while kinds:
        tally["runs"] += 1
        output = job.folder / f"run-{tally['runs']}"
        while not attempt(job, command, output, kinds[0] if kinds else "", dice):
            tally[kinds.pop(0)] += 1
        if outcome(output) != outcome(job.folder / "whole"):
            raise SystemExit(f"{output} differs from the uninterrupted run.")
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--interruptions", "--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", type=Path, default=Path("build/bin"))
    arguments = parser.parse_args()
    dice = random.Random(arguments.seed)
    launcher, trainer = (str(arguments.programs / name) for name in ("lockstep-run", "trainer"))

    total: Counter[str] = Counter()
    for make, ranks, share in JOBS:
        count = math.ceil(arguments.interruptions * share)
        with tempfile.TemporaryDirectory() as scratch:
            job = make(Path(scratch), dice)
            total += soak(job, [launcher, "-n", str(ranks), trainer], count, dice)
        print(f"{make.__name__} with -n {ranks} has come through {count}.", flush=True)
    runs = total.pop("runs", 0)
    print(", ".join(f"{count} × {kind}" for kind, count in total.most_common()))
    print(f"All {runs} runs ended bit for bit alike.")


if __name__ == "__main__":
    main()
