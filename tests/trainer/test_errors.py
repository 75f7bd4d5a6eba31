"""An error on any rank saves the last finished step, from which the run goes on exactly."""

import errno
import json
import resource
import sys

import pytest
from jobs import (
    BUILD,
    SOURCE,
    TRAINER,
    checkpoints,
    finish,
    metrics,
    program,
    run,
    start_ranks,
    trainer,
    write_config,
)
from language import make_model, write_lines
from peers import assert_close, mlp_job, weights
from safetensors.torch import load_file


def fragile(folder, sharding, fault=""):
    """Runs the task of that name in tests/support/own_parts.cpp. Returns each rank's result."""
    config = write_config(
        folder / "job.yaml",
        task="fragile",
        data={"train": folder.parent, "workers": 0},
        train={"batch_size": 6, "max_steps": 6, "val_every_steps": 2, "log_every": 1}
        | {"ema_decay": 0.5, "sharding": sharding},
        checkpoint={"every_steps": 0},
        distributed={"bucket_mb": 0.1},
    )
    ranks = start_ranks(2, program("tests/own_parts"), config, env={"FAULT": fault})
    return [finish(rank, status=1 if fault else 0) for rank in ranks]


def losses(output):
    return [(x["step"], x["loss"]) for split in ("train", "val") for x in metrics(output, split)]


@pytest.mark.parametrize(
    ("sharding", "faults"),
    [
        ("none", [("backward 2 1", 1), ("log 3 1", 3), ("val_log 4 0", 4), ("train_end 6 1", 6)]),
        ("optimizer", [("forward 2 0", 1), ("step_end 4 1", 4), ("step_end 6 0", 6)]),
        ("full", [("forward 2 1", 1), ("average 4 1", 4), ("backward 6 0", 5)]),
    ],
)
def test_an_exception_in_an_own_task_or_callback_on_one_rank(tmp_path, sharding, faults):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    whole.mkdir(), parts.mkdir()
    fragile(whole, sharding)
    for fault, saved in faults:
        results = fragile(parts, sharding, fault)
        place, _, rank = fault.split()
        said = f"[rank {rank}] a fault in {place}"
        assert "".join(result.err for result in results).count(said) == 1
        assert f"a fault in {place}" in json.loads((parts / "job/run.json").read_text())["error"]
        assert checkpoints(parts / "job")[-1] == saved
    assert "Done" in fragile(parts, sharding)[0].out
    assert losses(parts / "job") == losses(whole / "job")
    for part in (".", "ema", "best"):
        assert_close(weights(parts / "job" / part), weights(whole / "job" / part), 0)


@pytest.mark.cpu_build
@pytest.mark.parametrize(("path", "saved"), [("best/model", [3]), ("ema/model", [3, 6])])
def test_a_failed_write_is_made_up_for(tmp_path, bad_disk, path, saved):
    config, _, _ = mlp_job(tmp_path, train={"ema_decay": 0.5}, checkpoint={"every_steps": 0})
    trainer(config, f"output={tmp_path}/whole")
    (tmp_path / "trouble").touch()
    env = bad_disk("fsync", path, BAD_ERRNO=errno.ENOSPC)
    assert "No space left" in trainer(config, env=env, status=1).err
    assert checkpoints(tmp_path / "job") == saved
    trainer(config)
    for part in (".", "ema", "best"):
        assert_close(weights(tmp_path / "job" / part), weights(tmp_path / "whole" / part), 0)


@pytest.mark.cpu_build
def test_the_final_weights_are_written_where_no_checkpoint_fits(tmp_path, bad_disk):
    config, _, _ = mlp_job(tmp_path, data={"val": None})
    trainer(config, f"output={tmp_path}/whole")
    (tmp_path / "trouble").touch()
    trainer(config, env=bad_disk("fsync", "rank-0", BAD_ERRNO=errno.ENOSPC), status=1)
    assert not list((tmp_path / "job/checkpoints").glob("step-*"))
    assert_close(weights(tmp_path / "job"), weights(tmp_path / "whole"), 0)


@pytest.mark.cpu_build
def test_the_last_checkpoint_comes_before_the_final_weights(tmp_path):
    make_model(tmp_path / "base", "llama", {"vocab_size": 2000})
    write_lines(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}])
    config = write_config(
        tmp_path / "job.yaml",
        task="sft",
        model={"name": "causal_lm", "weights": "base", "lora": {"rank": 2, "merge": True}},
        data={"train": "rows.jsonl"},
        train={"max_steps": 3},
    )

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    assert "model.safetensors" in run(TRAINER, config, status=1, preexec_fn=limit_files).err
    assert checkpoints(tmp_path / "job") == [3]
    assert "Done" in trainer(config).out
    merged, base = (load_file(tmp_path / name / "model.safetensors") for name in ("job", "base"))
    assert merged.keys() == base.keys()
    assert any(not merged[name].equal(base[name]) for name in base)


@pytest.mark.cpu_build
def test_a_short_soak():
    """Its errors are rows, masks and a reward that break under a running job."""
    run(sys.executable, SOURCE / "tools/soak.py", "--interruptions=13", f"--programs={BUILD}/bin")
