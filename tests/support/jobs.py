"""Starts lockstep's programs as a user would, and reads what they leave."""

import json
import os
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LOCKSTEP_BUILD_DIR", SOURCE / "build"))
LOCKSTEP_RUN = BUILD / "bin/lockstep-run"
SIMULATE = BUILD / "bin/lockstep-simulate"
ON_GPUS = (BUILD / "tests/on-gpus").is_dir()


def program(path):
    """A built program. In a CUDA build it runs on real GPUs, or else on simulated ones."""
    on_gpus = BUILD / "tests/on-gpus" / Path(path).name
    return on_gpus if on_gpus.exists() else BUILD / path


TRAINER = program("bin/trainer")


@dataclass
class Result:
    status: int
    out: str
    err: str
    seconds: float


def start(*command, env=None, **options):
    return subprocess.Popen(
        [str(part) for part in command],
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        stdin=subprocess.DEVNULL,
        text=True,
        errors="replace",
        **options,
    )


def finish(process, status=0, timeout=400):
    began = time.monotonic()
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert status is None or process.returncode == status, out + err
    assert status != 0 or "simulated GPU: " not in err, err
    return Result(process.returncode, out, err, time.monotonic() - began)


def run(*command, status=0, **options):
    return finish(start(*command, **options), status)


def on_ranks(ranks):
    return [] if ranks == 1 else ["mpirun", "-np", ranks]


def trainer(*arguments, ranks=1, **options):
    return run(*on_ranks(ranks), TRAINER, *arguments, **options)


def simulate(folder, *arguments, gpus=2, **options):
    """Runs a program on simulated GPUs, also where there are real ones. Returns its report too."""
    report = folder / "report.json"
    result = run(SIMULATE, "--gpus", gpus, "--report", report, *arguments, **options)
    return result, json.loads(report.read_text())


def write_config(path, **config):
    """JSON is YAML. The output goes beside the file."""
    path.write_text(json.dumps({"output": path.with_suffix("")} | config, default=str, indent=1))
    return path


def metrics(folder, split):
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if line["split"] == split]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(ranks, *command, env=None):
    """Without a launcher, which would kill the survivors of a failure before they could speak."""
    shared = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [start(*command, env=shared | {"RANK": rank} | (env or {})) for rank in range(ranks)]


def watch_ranks(count, *command, env, stopped=None):
    """Returns all that the ranks printed, their statuses, and the seconds from start-up on."""
    ranks = start_ranks(count, *command, env=env)
    try:
        heading = ranks[0].stderr.readline()
        assert heading.startswith("rank"), heading
        began = time.monotonic()
        statuses = [rank.wait(timeout=60) for index, rank in enumerate(ranks) if index != stopped]
        seconds = time.monotonic() - began
    finally:
        for rank in ranks:
            rank.kill()
    return heading + "".join(rank.stderr.read() for rank in ranks), statuses, seconds


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def has_logged(folder):
    path = folder / "metrics.jsonl"
    return lambda: path.exists() and path.stat().st_size > 0


def in_namespaces(script, *flags, **options):
    """Runs a shell script as root of namespaces of its own, if this machine allows any."""
    command = ["unshare", "--map-root-user", *flags]
    if subprocess.run([*command, "true"], capture_output=True).returncode != 0:
        pytest.skip("this machine allows no user namespaces")
    return run(*command, "bash", "-ec", script, **options)


def checkpoints(folder):
    names = (path.name[5:] for path in folder.glob("checkpoints/step-*"))
    return sorted(int(name) for name in names if name.isdigit())
