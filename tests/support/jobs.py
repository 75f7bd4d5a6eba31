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
TRAINER = BUILD / "bin/trainer"
LOCKSTEP_RUN = BUILD / "bin/lockstep-run"
# More ranks than GPUs are refused, so these tests keep to the CPU. The nccl rank tests do not.
os.environ["CUDA_VISIBLE_DEVICES"] = ""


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
    return Result(process.returncode, out, err, time.monotonic() - began)


def run(*command, status=0, **options):
    return finish(start(*command, **options), status)


def on_ranks(ranks):
    return [] if ranks == 1 else ["mpirun", "-np", ranks]


def trainer(*arguments, ranks=1, **options):
    return run(*on_ranks(ranks), TRAINER, *arguments, **options)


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
