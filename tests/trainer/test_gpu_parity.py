"""Each kind of model on GPUs, against one CPU process."""

import re

import pytest
import torch
from jobs import metrics, trainer, write_config
from safetensors.torch import save_file
from test_language_models import make_job


def vmamba(_):
    return ["model.width=8", "optimizer.name=sgd", "optimizer.lr=0.01", "train.batch_size=7"]


def resnet(folder):
    torch.manual_seed(0)
    data = {"input": torch.randn(14, 3, 40, 40), "labels": torch.arange(14) % 3}
    save_file(data, folder / "data.safetensors")
    config = write_config(
        folder / "job.yaml",
        model={"name": "resnet18", "sync_batch_norm": True},
        data={"format": "tensors", "train": "data.safetensors"},
        train={"batch_size": 7},
        optimizer={"name": "sgd", "lr": 1e-4},
    )
    return [config]


def sft(folder):
    return [make_job(folder)[0]]


def dpo(folder):
    return [make_job(folder, task="dpo")[0]]


MODELS = [vmamba, resnet, sft, dpo]


def losses(folder, job, *settings, ranks):
    steps = ["train.max_steps=3", "train.log_every=1", "schedule.warmup_steps=0", "data.val=null"]
    trainer(*job, *steps, *settings, f"output={folder}", ranks=ranks)
    return [line["loss"] for line in metrics(folder, "train")]


@pytest.fixture(scope="module", params=MODELS)
def case(request, tmp_path_factory):
    """A model's place in the list, its job, and its losses in one CPU process."""
    folder = tmp_path_factory.mktemp("job")
    job = request.param(folder)
    on_cpu = losses(folder / "cpu", job, "distributed.backend=shm", ranks=1)
    return MODELS.index(request.param), job, on_cpu


# The numbers of GPUs take turns from model to model. Sharding needs at least two to show.
@pytest.mark.parametrize(
    ("sharding", "ranks"), [("none", (1, 3)), ("optimizer", (3, 2)), ("full", (2, 3))]
)
def test_fp32_losses_equal_one_cpu_process(tmp_path, case, sharding, ranks):
    index, job, on_cpu = case
    found = losses(tmp_path, job, f"train.sharding={sharding}", ranks=ranks[index % 2])
    assert found == pytest.approx(on_cpu, rel=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sixteen_bits_start_where_fp32_does(tmp_path, case, precision):
    _, job, on_cpu = case
    first, *later = losses(tmp_path, job, f"train.precision={precision}", ranks=2)
    assert first == pytest.approx(on_cpu[0], rel=3e-2)
    assert all(0 < loss < 2 * max(on_cpu) for loss in later)


def test_the_default_job_takes_a_gpu_for_each_rank_and_learns_as_on_the_cpu(tmp_path):
    job = ["train.max_steps=20", "train.log_every=1", "data.val=null"]
    result = trainer(*job, f"output={tmp_path}/gpus", ranks=2)
    assert re.findall(r"(cuda:\d) +\d+ +nccl", result.err) == ["cuda:0", "cuda:1"]
    trainer(*job, "distributed.backend=shm", f"output={tmp_path}/cpu")
    found, on_cpu = (
        [line["loss"] for line in metrics(tmp_path / name, "train")] for name in ("gpus", "cpu")
    )
    assert len(found) == 20
    assert found == pytest.approx(on_cpu, rel=1e-3)
