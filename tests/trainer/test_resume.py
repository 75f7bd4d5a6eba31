"""A run survives being stopped, killed and moved."""

import shutil
import signal

import pytest
import torch
from jobs import (
    SOURCE,
    TRAINER,
    finish,
    has_logged,
    in_namespaces,
    metrics,
    run,
    start,
    start_ranks,
    trainer,
    wait_until,
    write_config,
)
from peers import assert_close, mlp_job, weights
from safetensors.torch import save_file

STATEFUL = {
    "model": {"dropout": 0.2},
    "data": {"shuffle": True, "workers": 2},
    "train": {"epochs": 3, "ema_decay": 0.9, "micro_batch_size": 4},
    "optimizer": {"name": "adamw", "lr": 0.01},
    "schedule": {"name": "cosine", "warmup_steps": 2},
    "checkpoint": {"every_steps": 1, "keep": 100},
}


def steps_and_losses(folder):
    return [(line["step"], line["loss"]) for s in ("train", "val") for line in metrics(folder, s)]


def rewound(folder, step):
    """A copy of a finished run, as if it had been killed after saving that step."""
    copy = shutil.copytree(folder, folder.with_name(f"from-{step}"))
    (copy / "model.safetensors").unlink()
    for checkpoint in (copy / "checkpoints").glob("step-*"):
        if int(checkpoint.name[5:]) > step:
            shutil.rmtree(checkpoint)
    return copy


def test_resuming_from_any_step_is_bit_for_bit(tmp_path):
    config, _, _ = mlp_job(tmp_path, **STATEFUL)
    whole = tmp_path / "job"
    trainer(config, ranks=2)
    for step in (2, 3, 8, 9):
        folder = rewound(whole, step)
        result = trainer(config, f"output={folder}", ranks=2)
        assert ("is finished already" if step == 9 else f"checkpoint of step {step}") in result.out
        for part in (".", "ema", "best"):
            assert_close(weights(folder / part), weights(whole / part), 0)
        assert steps_and_losses(folder) == steps_and_losses(whole)


def test_resuming_on_other_ranks_and_with_other_sharding(tmp_path):
    config, _, _ = mlp_job(tmp_path, **STATEFUL | {"model": {}})
    trainer(config, "train.sharding=full", ranks=4)
    for step, ranks, sharding in [(2, 3, "optimizer"), (4, 1, "none"), (5, 2, "full")]:
        folder = rewound(tmp_path / "job", step)
        trainer(config, f"output={folder}", f"train.sharding={sharding}", ranks=ranks)
        assert_close(weights(folder), weights(tmp_path / "job"), 1e-4)


@pytest.mark.cpu_build
def test_more_epochs_are_fine_and_another_model_is_not(tmp_path):
    config, _, _ = mlp_job(tmp_path, model={"weights": None})
    trainer(config)
    assert "model.hidden: it is [8]" in trainer(config, "model.hidden=[8]", status=2).err
    trainer(config, "train.epochs=3")
    trainer(config, "train.epochs=3", f"output={tmp_path}/whole")
    assert_close(weights(tmp_path / "job"), weights(tmp_path / "whole"), 0)


@pytest.mark.cpu_build
def test_a_damaged_checkpoint_is_passed_over_aloud(tmp_path):
    config, _, _ = mlp_job(tmp_path, **STATEFUL)
    trainer(config, ranks=2)
    folder = rewound(tmp_path / "job", 5)
    (folder / "checkpoints/step-00000005/rank-1.safetensors").write_bytes(b"")
    result = trainer(config, f"output={folder}", ranks=2)
    assert result.err.count("fall back to the checkpoint of step 4") == 1
    assert_close(weights(folder), weights(tmp_path / "job"), 0)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_rank_saves_and_stops_all(tmp_path, number):
    config, _, _ = mlp_job(tmp_path, data={"val": None}, train={"epochs": 1e6})
    ranks = start_ranks(2, TRAINER, config)
    wait_until(has_logged(tmp_path / "job"))
    ranks[1].send_signal(number)
    for rank in ranks:
        finish(rank, status=75)
    last = metrics(tmp_path / "job", "train")[-1]["step"]
    assert f"checkpoint of step {last}." in trainer(config, f"train.max_steps={last + 1}").out


@pytest.mark.cpu_build
def test_a_second_job_in_one_folder_is_refused(tmp_path):
    config, _, _ = mlp_job(tmp_path, data={"val": None}, train={"epochs": 1e6, "log_every": 500})
    first = start(TRAINER, config)
    try:
        wait_until(has_logged(tmp_path / "job"))
        assert "another job is using" in trainer(config, status=2).err
    finally:
        first.kill()


@pytest.mark.cpu_build
def test_a_full_disk_leaves_the_older_checkpoint_whole(tmp_path):
    config, _, _ = mlp_job(tmp_path, **STATEFUL | {"model": {"hidden": [9000], "weights": None}})
    disk = tmp_path / "job"
    disk.mkdir()
    script = f"""
        mount -t tmpfs -o size=7m none {disk}
        mpirun -np 2 {TRAINER} {config} || echo "status $?"
        mount -o remount,size=100m {disk}
        mpirun -np 2 {TRAINER} {config}"""
    result = in_namespaces(script, "--mount")
    assert f"cannot write {disk}/" in result.err
    assert result.err.count("No space left on device") == 1
    assert "status 1" in result.out
    assert "Resuming from the checkpoint of step 2" in result.out
    assert "damaged" not in result.err


@pytest.mark.cpu_build
def test_ranks_with_different_configs_or_files_are_refused(tmp_path):
    config, _, data = mlp_job(tmp_path)
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
        save_file(data | {"input": data["input"] + len(name)}, tmp_path / name / "local")
    for said, here, there in [
        ("optimizer.lr is 0.2 on rank 1", "optimizer.lr=0.1", "optimizer.lr=0.2"),
        ("data.train is 23 samples with checksum", "data.train=local", "data.train=local"),
    ]:
        first = ["-np", 1, "-wdir", tmp_path / "here", TRAINER, config, here]
        second = ["-np", 1, "-wdir", tmp_path / "there", TRAINER, config, there]
        assert run("mpirun", *first, ":", *second, status=2).err.count(said) == 1


def released_job(folder):
    """The job that wrote tests/reference/checkpoint-v1, on two ranks, at step 2."""
    data = {"input": torch.arange(60.0).view(10, 6).sin(), "labels": torch.arange(10) % 3}
    save_file(data, folder / "data.safetensors")
    return write_config(
        folder / "job.yaml",
        model={"name": "mlp", "hidden": [20]},
        data={"format": "tensors", "train": "data.safetensors"},
        train={"max_steps": 5, "batch_size": 4, "ema_decay": 0.9},
        optimizer={"lr": 0.05},
        schedule={"name": "cosine"},
        checkpoint={"every_steps": 2},
    )


def test_format_1_still_opens(tmp_path):
    stored = SOURCE / "tests/reference/checkpoint-v1"
    shutil.copytree(stored / "step-00000002", tmp_path / "job/checkpoints/step-00000002")
    assert "checkpoint of step 2" in trainer(released_job(tmp_path)).out
    assert_close(weights(tmp_path / "job"), weights(stored), 1e-4)
