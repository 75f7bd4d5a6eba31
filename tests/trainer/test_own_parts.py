"""A task, models and a callback that come from a user's own program."""

import sys

import pytest
import torch
from jobs import SOURCE, metrics, on_ranks, program, run, write_config
from peers import assert_close, weights
from safetensors.torch import save_file

RESTORE = SOURCE / "examples/restore"


@pytest.fixture
def restore(tmp_path):
    run(sys.executable, RESTORE / "make_pairs.py", cwd=tmp_path)
    command = [program("examples/restore")]

    def start(*arguments, verb="train", ranks=1, **options):
        return run(
            *on_ranks(ranks),
            *command,
            verb,
            RESTORE / "job.yaml",
            *arguments,
            cwd=tmp_path,
            **options,
        )

    return start


def test_the_restoration_example_is_the_same_on_any_ranks_and_resumes(restore, tmp_path):
    assert len((RESTORE / "restore.cpp").read_text().splitlines()) < 120
    job = [
        "optimizer.name=sgd",
        "optimizer.lr=0.05",
        "restore.patch=8",
        "train.batch_size=30",
        "restore.width=8",
    ]
    restore(*job, "train.epochs=2", "output=alone")
    restore(
        *job,
        "train.epochs=1",
        "train.sharding=full",
        "train.activation_checkpointing=true",
        ranks=3,
    )
    assert "Resuming" in restore(*job, "train.epochs=2", "train.micro_batch_size=4", ranks=2).out
    output = tmp_path / "runs/restore"
    assert_close(weights(output), weights(tmp_path / "alone"), 1e-4)
    alone = metrics(tmp_path / "alone", "val")[-1]
    assert metrics(output, "val")[-1] == pytest.approx(alone, rel=1e-4)
    assert "val psnr" in (output / "report.html").read_text()
    restore(*job, verb="eval", ranks=2)
    assert metrics(output, "val")[-1]["psnr"] == pytest.approx(alone["psnr"], rel=1e-4)


@pytest.mark.cpu_build
def test_it_learns_and_its_keys_are_checked(restore, tmp_path):
    restore("restore.patch=16", ranks=2)
    # The noise has a deviation of 25 in 255, which is 20 dB.
    assert metrics(tmp_path / "runs/restore", "val")[-1]["psnr"] > 23
    assert "61 training and 9 validation" in restore(verb="check").out
    for said, setting in [
        ('Did you mean "restore.patch"', "restore.pach=8"),
        ("must be at least 4", "restore.patch=2"),
        ("restore.width: it is 8, but the run", "restore.width=8"),
        ("no effect with task restore", "train.mixup=1"),
    ]:
        assert said in restore(setting, status=2).err
    assert "makes no predictions" in restore(verb="predict", status=2).err


@pytest.fixture
def own(tmp_path):
    torch.manual_seed(0)
    save_file({"input": torch.randn(9, 300), "labels": torch.arange(9) % 3}, tmp_path / "rows")
    config = write_config(
        tmp_path / "job.yaml",
        data={"format": "tensors", "train": "rows", "val": "rows"},
        train={"batch_size": 3, "epochs": 2},
    )
    return lambda *arguments, verb="train", **options: run(
        program("tests/own_parts"), verb, config, *arguments, **options
    )


@pytest.mark.cpu_build
def test_nothing_hangs_on_a_models_name(own, tmp_path):
    own("model.name=plain")
    found = []
    for name in ("plain", "not_a_vmamba", "causal_lm", "torchscript"):
        own(
            f"model.name={name}",
            f"model.weights={tmp_path}/job/model.safetensors",
            f"output={tmp_path}/{name}",
        )
        found.append(weights(tmp_path / name))
        assert_close(found[-1], found[0], 0)


def test_a_models_own_key_and_its_integer_buffer_in_bf16(own, tmp_path):
    own("model.name=keyed", "model.inner=7", "model.dtype=bf16")
    found = weights(tmp_path / "job")
    assert (found["head.weight"].shape, found["head.weight"].dtype) == ((3, 7), torch.bfloat16)
    assert found["order"].tolist() == list(range(299, -1, -1))
    assert "model.inner 7, model.name keyed" in own(verb="eval").out
    other = own("model.name=plain", "model.inner=7", f"output={tmp_path}/other", status=2)
    assert "It goes with: keyed" in other.err


@pytest.mark.cpu_build
def test_a_callback_keeps_its_state_adds_a_score_and_ends_the_run(own, tmp_path):
    own("model.name=plain", "train.max_steps=3", "train.monitor=seen")
    own("model.name=plain", "counter.limit=5", "train.monitor=seen")
    assert [(line["step"], line["seen"]) for line in metrics(tmp_path / "job", "val")] == [
        (3, 3),
        (5, 5),
    ]
    assert_close(weights(tmp_path / "job/best"), weights(tmp_path / "job"), 0)


@pytest.mark.cpu_build
def test_a_task_with_adapters_resumes_on_its_starting_weights(own, tmp_path):
    own("model.name=plain")
    job = ["task=head_only", f"model.weights={tmp_path}/job/model.safetensors"]
    own(*job, f"output={tmp_path}/whole")
    own(*job, f"output={tmp_path}/parts", "train.epochs=1")
    other = own(job[0], "model.weights=null", f"output={tmp_path}/parts", status=2)
    assert "another base model" in other.err
    own(*job, f"output={tmp_path}/parts")
    assert_close(weights(tmp_path / "parts"), weights(tmp_path / "whole"), 0)
