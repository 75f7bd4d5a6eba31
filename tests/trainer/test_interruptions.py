"""Signals, lost readers and bad disks."""

import errno
import json
import os
import signal
import time

import pytest
import torch
from jobs import (
    LOCKSTEP_RUN,
    TRAINER,
    checkpoints,
    finish,
    has_logged,
    metrics,
    run,
    start,
    start_ranks,
    trainer,
    wait_until,
)
from peers import assert_close, mlp_job, weights
from safetensors.torch import save_file
from soak import descendants

pytestmark = pytest.mark.cpu_build
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1]


@pytest.fixture
def endless(tmp_path):
    """Its steps take so long that a rank which is killed a second later has not saved."""
    slow = {"epochs": 1e6, "batch_size": 4000, "micro_batch_size": 1}
    return mlp_job(tmp_path, samples=4000, data={"val": None}, train=slow)[0]


@pytest.mark.parametrize("number", SIGNALS)
@pytest.mark.parametrize("whom", ["launcher", "everyone"])
def test_a_signal_saves_although_the_reader_has_gone(endless, tmp_path, number, whom):
    job = start(LOCKSTEP_RUN, "-n", 2, TRAINER, endless)
    wait_until(has_logged(tmp_path / "job"))
    job.stdout.close()
    job.stderr.close()
    for pid in [job.pid, *(descendants(job.pid) if whom == "everyone" else [])]:
        os.kill(pid, number)
    assert job.wait(60) == 75
    assert checkpoints(tmp_path / "job") == [metrics(tmp_path / "job", "train")[-1]["step"]]
    assert "The run stopped" in (tmp_path / "job/report.html").read_text()


@pytest.mark.parametrize("launcher", [[], [LOCKSTEP_RUN, "-n", 2]])
def test_under_nohup_and_without_a_reader_it_goes_on(tmp_path, launcher):
    config, _, _ = mlp_job(tmp_path, data={"val": None}, train={"epochs": 1e6})
    job = start("nohup", *launcher, TRAINER, config)
    wait_until(has_logged(tmp_path / "job"))
    job.stdout.close()
    job.stderr.close()
    job.send_signal(signal.SIGHUP)
    try:
        time.sleep(2)
        log = tmp_path / "job/metrics.jsonl"
        size = log.stat().st_size
        wait_until(lambda: job.poll() is not None or log.stat().st_size > size + 10_000)
        assert job.poll() is None
    finally:
        job.terminate()
    assert job.wait(60) == 75


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_second_ctrl_c_or_the_launchers_death_ends_the_ranks(tmp_path, how):
    job = start(LOCKSTEP_RUN, "-n", 2, "sh", "-c", "trap '' USR1; echo ready; exec sleep 100")
    assert job.stdout.readline() + job.stdout.readline() == "ready\n" * 2
    job.send_signal(signal.SIGINT)
    time.sleep(0.5)
    family = descendants(job.pid)
    job.send_signal(how)
    assert finish(job, status=None, timeout=30).status != 0
    wait_until(lambda: not any(os.path.exists(f"/proc/{pid}/fd/1") for pid in family), 10)


@pytest.mark.parametrize("every_steps", [0, 500])
def test_a_validation_is_cut_short_and_taken_again(tmp_path, every_steps):
    config, _, data = mlp_job(
        tmp_path,
        train={"micro_batch_size": 1, "ema_decay": 0.5},
        data={"val": tmp_path / "long"},
        checkpoint={"every_steps": every_steps},
    )
    save_file({name: torch.cat([rows] * 150) for name, rows in data.items()}, tmp_path / "long")
    trainer(config, f"output={tmp_path}/whole", ranks=2)
    ranks = start_ranks(2, TRAINER, config)
    # The second validation follows this step.
    wait_until(
        lambda: (
            has_logged(tmp_path / "job")()
            and '"step":6' in (tmp_path / "job/metrics.jsonl").read_text()
        )
    )
    ranks[1].terminate()
    for rank in ranks:
        finish(rank, status=75)
    assert checkpoints(tmp_path / "job") == [3, 6]
    assert [line["step"] for line in metrics(tmp_path / "job", "val")] == [3]
    trainer(config, ranks=2)
    assert metrics(tmp_path / "job", "val") == metrics(tmp_path / "whole", "val")
    for part in (".", "ema", "best"):
        assert_close(weights(tmp_path / "job" / part), weights(tmp_path / "whole" / part), 0)


@pytest.mark.parametrize("command", ["train", "eval", "predict", "check"])
def test_a_signal_to_one_rank_ends_a_command_that_is_still_starting(tmp_path, bad_disk, command):
    config, _, _ = mlp_job(tmp_path)
    (tmp_path / "trouble").touch()
    ranks = start_ranks(2, TRAINER, command, config, env=bad_disk("pread", "data.safetensors"))
    try:
        assert ranks[0].stderr.readline().startswith("rank")
        ranks[1].terminate()
        first, second = (finish(rank, status=75, timeout=60).err for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert first.splitlines()[-1].startswith("Stopped by a signal")
    assert "died" not in first + second


def test_checkpoints_follow_the_clock(tmp_path):
    config, _, _ = mlp_job(
        tmp_path,
        data={"val": None},
        train={"epochs": 1e6, "log_every": 100},
        checkpoint={"every_steps": 0, "every_s": 1e-9, "keep": 10},
    )
    ranks = start_ranks(2, TRAINER, config)
    try:
        wait_until(lambda: len(checkpoints(tmp_path / "job")) >= 4)
    finally:
        for rank in ranks:
            rank.kill()
    # Every step is late by that clock, but saving may take only a twentieth of the time.
    saved = checkpoints(tmp_path / "job")
    assert saved[0] == 1
    assert saved[3] > 4


def wait_for_stall(rank, path):
    """A busy machine's real disk may stall on other files too."""
    assert any("has stalled" in line and path in line for line in rank.stderr)


@pytest.mark.parametrize(
    ("count", "call", "path", "workers"),
    [
        (1, "pread", "data.safetensors", 0),
        (2, "pread", "data.safetensors", 1),
        (2, "fsync", "rank-1.safetensors", 0),
        (2, "fsync", "report.html", 0),
    ],
)
def test_a_stall_is_named_at_each_timeout_and_a_signal_ends_it(
    tmp_path, bad_disk, count, call, path, workers
):
    config, _, _ = mlp_job(
        tmp_path,
        data={"val": None, "workers": workers},
        train={"epochs": 1e6, "log_every": 100},
        checkpoint={"every_steps": 100},
        distributed={"timeout_s": 1.5},
    )
    ranks = start_ranks(count, TRAINER, config, env=bad_disk(call, path))
    try:
        wait_until(lambda: checkpoints(tmp_path / "job"))
        (tmp_path / "trouble").touch()
        stalled = 1 if "rank-1" in path else 0
        for _ in range(2):
            wait_for_stall(ranks[stalled], path)
        ranks[count - 1 - stalled].terminate()
        assert [rank.wait(30) for rank in ranks] == [1] * count
    finally:
        for rank in ranks:
            rank.kill()
    assert (
        f"checkpoint of step {checkpoints(tmp_path / 'job')[-1]}."
        in trainer(config, f"train.max_steps={checkpoints(tmp_path / 'job')[-1] + 1}").out
    )


def test_the_report_goes_on_after_one_slow_write(tmp_path, bad_disk):
    config, _, _ = mlp_job(
        tmp_path,
        data={"val": None},
        train={"epochs": 1e6, "log_every": 100},
        checkpoint={"every_steps": 10**9},
        distributed={"timeout_s": 1.5},
    )
    summary = tmp_path / "job/run.json"
    [rank] = start_ranks(1, TRAINER, config, env=bad_disk("fsync", "report.html"))
    try:
        wait_until(summary.exists)
        (tmp_path / "trouble").touch()
        wait_for_stall(rank, "report.html")
        stalled_at = metrics(tmp_path / "job", "train")[-1]["step"]
        (tmp_path / "trouble").unlink()
        wait_until(lambda: json.loads(summary.read_text())["step"] > stalled_at)
    finally:
        rank.kill()


@pytest.mark.parametrize(
    "path", ["data.safetensors", "start.safetensors", "job.yaml", "rank-0.safetensors"]
)
def test_an_error_of_the_disk_is_status_1_and_damages_nothing(tmp_path, bad_disk, path):
    config, _, _ = mlp_job(tmp_path)
    if path.startswith("rank"):
        trainer(config, "train.epochs=1")
    (tmp_path / "trouble").touch()
    env = bad_disk("pread", path, BAD_ERRNO=errno.EIO)
    assert f"{path}: Input/output error" in trainer(config, env=env, status=1).err
    assert not list(tmp_path.rglob("*.damaged"))


def test_restarts_back_off_and_count_anew_after_a_checkpoint(tmp_path):
    config, _, _ = mlp_job(tmp_path)
    tries = tmp_path / "tries"
    # Each of the first three tries trains for one more step, and then fails.
    script = f"""
        echo >> {tries}; n=$(wc -l < {tries})
        [ $n -gt 3 ] || {TRAINER} {config} train.max_steps=$n
        exit 1"""
    said = run(LOCKSTEP_RUN, "-n", 1, "--restarts", 2, "sh", "-c", script, status=1).err
    pauses = [line.split("Restart ")[1] for line in said.splitlines() if "Restart " in line]
    assert pauses == ["1 of 2, in 1 s."] * 3 + ["2 of 2, in 2 s."]
