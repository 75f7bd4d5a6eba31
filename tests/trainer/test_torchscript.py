"""Models that were written in Python: scripted, trained on ranks, and loaded back."""

import sys

import pytest
import timm
import torch
from jobs import BUILD, ON_GPUS, SOURCE, metrics, run, trainer, write_config
from peers import assert_close, weights
from safetensors.torch import save_file
from tiny_mamba import TinyMamba
from torch import nn

OPS = BUILD / "lib/liblockstep_ops.so"
# The tests' Python has no CUDA, so it cannot load the library of a CUDA build.
needs_ops = pytest.mark.skipif(ON_GPUS, reason="needs the operators in Python")


def plain_scan(u, delta, A, B, C, D, bias):
    """From the definition in ops/scan.h, one pixel at a time."""
    height, width, channels = u.shape[1:]
    by_rows = [(y, x) for y in range(height) for x in range(width)]
    by_columns = sorted(by_rows, key=lambda pixel: pixel[::-1])
    out = torch.zeros_like(u)
    for route, pixels in enumerate([by_rows, by_columns, by_rows[::-1], by_columns[::-1]]):
        own, state = slice(route * channels, (route + 1) * channels), 0
        for y, x in pixels:
            step = nn.functional.softplus(delta[route, :, y, x] + bias[own])[..., None]
            drive = step * B[route, :, y, x, None] * u[:, y, x, :, None]
            state = (step * A[own]).exp() * state + drive
            out[:, y, x] += (state * C[route, :, y, x, None]).sum(-1) + D[own] * u[:, y, x]
    return out


@pytest.fixture
def schema():
    """Lets Python script a call of the scan, in either build."""
    if not ON_GPUS:
        torch.ops.load_library(OPS)
    elif not hasattr(torch.ops.lockstep, "cross_scan"):
        tensors = ", ".join(
            f"Tensor {name}" for name in ["u", "delta", "A", "B", "C", "D", "delta_bias"]
        )
        torch.library.define("lockstep::cross_scan", f"({tensors}) -> Tensor")


def job_for(folder, script, shape, samples=7, **model):
    torch.manual_seed(1)
    data = {"input": torch.randn(samples, *shape), "labels": torch.arange(samples) % 3}
    save_file(data, folder / "data.safetensors")
    script.save(folder / "model.pt")
    path = folder / "data.safetensors"
    config = write_config(
        folder / "job.yaml",
        model={"name": "torchscript", "weights": "model.pt"} | model,
        data={"format": "tensors", "train": path, "val": path, "shuffle": False},
        train={"batch_size": 7, "log_every": 1, "tf32": False},
        optimizer={"name": "sgd", "lr": 1, "momentum": 0, "weight_decay": 0},
    )
    return config, data


def assert_pythons_gradients(model, data, folder):
    """After one step at a rate of 1, a weight has moved by its gradient."""
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    nn.functional.cross_entropy(model(data["input"]), data["labels"]).backward()
    trained = weights(folder / "job")
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(start[name] - trained[name], parameter.grad, rtol=0, atol=1e-4)
    assert_close(
        {name: trained[name] for name, _ in model.named_buffers()},
        dict(model.named_buffers()),
        1e-4,
    )
    model.load_state_dict(trained, strict=True)
    loss = nn.functional.cross_entropy(model.eval()(data["input"]), data["labels"])
    assert metrics(folder / "job", "val")[-1]["loss"] == pytest.approx(loss.item(), rel=1e-3)


def test_timms_resnet(tmp_path):
    torch.manual_seed(0)
    model = timm.create_model("resnet18", num_classes=3, zero_init_last=False)
    job, data = job_for(tmp_path, torch.jit.script(model), (3, 64, 64), sync_batch_norm=True)
    assert "warning" not in trainer(job, ranks=3).err
    assert_pythons_gradients(model, data, tmp_path)


def test_a_model_that_uses_the_scan(tmp_path, schema, monkeypatch):
    torch.manual_seed(0)
    model = TinyMamba(8, 3)
    job, data = job_for(tmp_path, torch.jit.script(model), (1, 28, 28))
    trainer(job, ranks=3)
    monkeypatch.setattr(torch.ops.lockstep, "cross_scan", plain_scan)
    assert_pythons_gradients(model, data, tmp_path)


@needs_ops
def test_the_operator_has_two_derivatives_and_works_under_autocast(schema):
    torch.manual_seed(0)
    shapes = [
        (2, 3, 2, 5),
        (4, 2, 3, 2, 5),
        (20, 2),
        (4, 2, 3, 2, 2),
        (4, 2, 3, 2, 2),
        (20,),
        (20,),
    ]
    inputs = [(-torch.rand(shape)).requires_grad_() for shape in shapes]

    def results(scan):
        y = scan(*inputs)
        first = torch.autograd.grad(y.square().sum(), inputs, retain_graph=True)
        with_graph = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in with_graph), inputs)
        return dict(enumerate([y, *first, *second]))

    assert_close(results(torch.ops.lockstep.cross_scan), results(plain_scan), 1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        y = torch.ops.lockstep.cross_scan(inputs[0].bfloat16(), *inputs[1:])
    assert y.dtype == torch.float32
    assert_close({"y": y}, {"y": plain_scan(*inputs)}, 1e-2)


@pytest.mark.cpu_build
@needs_ops
def test_the_worked_example_learns(tmp_path):
    example = SOURCE / "examples/torchscript"
    run(sys.executable, example / "tiny_mamba.py", OPS, "tiny_mamba.pt", cwd=tmp_path)
    trainer(example / "job.yaml", "train.epochs=1", ranks=2, cwd=tmp_path)
    assert metrics(tmp_path / "runs/tiny-mamba", "val")[-1]["accuracy"] > 0.7


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x.view(x.size(0), -1)))


def test_shares_of_one_row_or_none_and_a_resume(tmp_path):
    job, _ = job_for(tmp_path, torch.jit.script(Small()), (2, 3), samples=9)
    settings = [job, "optimizer.lr=0.1", "train.ema_decay=0.9", "train.precision=bf16"]
    refusal = trainer(*settings, ranks=3, status=2).err
    assert "train.drop_last: a batch of 2 leaves a rank without samples" in refusal
    settings.append("model.sync_batch_norm=false")
    trainer(*settings, "train.epochs=3", f"output={tmp_path}/whole", ranks=3)
    for epochs in (2, 3):
        trainer(*settings, f"train.epochs={epochs}", ranks=3)
    assert_close(weights(tmp_path / "job"), weights(tmp_path / "whole"), 0)
    trainer("eval", *settings, ranks=2)
    *_, trained, evaluated = metrics(tmp_path / "job", "val")
    assert evaluated["loss"] == pytest.approx(trained["loss"], rel=1e-2)


@pytest.mark.cpu_build
@pytest.mark.parametrize("mode", ["training", "eval"])
def test_a_traced_model_is_refused_where_its_mode_is_wrong(tmp_path, mode):
    traced = torch.jit.trace(
        Small().train(mode == "training"), torch.ones(2, 2, 3), check_trace=False
    )
    job, _ = job_for(tmp_path, traced, (2, 3))
    said = f'traced, which fixed batch_norm in BatchNorm1d "body.1" in {mode} mode'
    assert said in trainer(job, status=2).err
    trainer("eval", job, status=2 if mode == "training" else 0)


def test_a_traced_model_without_modes_trains(tmp_path):
    model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0), nn.Linear(8, 3))
    job, data = job_for(tmp_path, torch.jit.trace(model, torch.ones(2, 6)), (6,))
    trainer(job, ranks=2)
    assert_pythons_gradients(model, data, tmp_path)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.signs = nn.Embedding(2, 3, scale_grad_by_freq=True)

    def forward(self, x):
        return self.signs((x > 0).long()).sum(1)


@pytest.mark.cpu_build
def test_an_embedding_that_counts_tokens_is_refused_on_several_ranks(tmp_path):
    job, _ = job_for(tmp_path, torch.jit.script(Counting()), (6,))
    said = trainer(job, ranks=2, status=2).err
    assert '"signs.weight" has the option scale_grad_by_freq' in said
    trainer(job, ranks=1)


@pytest.mark.cpu_build
def test_a_script_that_does_not_fit_is_explained(tmp_path):
    job, _ = job_for(tmp_path, torch.jit.script(nn.Linear(5, 3)), (6,))
    assert "fails on a batch of [2, 6]: RuntimeError: mat1 and mat2" in trainer(job, status=2).err
    torch.jit.script(nn.Linear(6, 2)).save(tmp_path / "model.pt")
    assert "the script has 2 classes, but the job needs 3" in trainer(job, status=2).err
    torch.save(nn.Linear(6, 3).state_dict(), tmp_path / "model.pt")
    assert "torch.jit.script(model).save" in trainer(job, status=2).err
