"""Class weights, schedules, frozen BatchNorm and early stopping, against PyTorch."""

import csv
import re

import pytest
import torch
import torchvision
from jobs import metrics, trainer, write_config
from peers import assert_close, mlp_job, train, weights
from safetensors import safe_open
from safetensors.torch import save_file


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("[1, 0.25, 0, 3]", [1, 0.25, 0, 3]),
        ("{3: 2.5}", [1, 1, 1, 2.5]),
        ("balanced", [23 / 24] * 3 + [23 / 20]),
    ],
)
def test_class_weights_over_uneven_ranks(tmp_path, given, meant):
    config, model, data = mlp_job(
        tmp_path, train={"micro_batch_size": 2, "batch_size": 9, "label_smoothing": 0.1}
    )
    trainer(config, f"train.class_weights={given}", ranks=3)
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    losses = train(model, data, sgd, batch=9, smoothing=0.1, class_weights=torch.tensor(meant))
    assert_close(weights(tmp_path / "job"), model.state_dict())
    assert [line["loss"] for line in metrics(tmp_path / "job", "train")] == pytest.approx(
        losses, rel=1e-4
    )


@pytest.mark.cpu_build
@pytest.mark.parametrize(
    ("schedule", "power"), [({"name": "linear"}, 1), ({"name": "polynomial"}, 0.9)]
)
def test_schedules_and_the_printed_mean(tmp_path, schedule, power):
    config, model, data = mlp_job(tmp_path, schedule=schedule, train={"log_every": 3})
    out = trainer(config, ranks=2).out
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    losses = train(
        model, data, sgd, after_step=torch.optim.lr_scheduler.PolynomialLR(sgd, 6, power).step
    )
    assert_close(weights(tmp_path / "job"), model.state_dict())
    assert [line["loss"] for line in metrics(tmp_path / "job", "train")] == pytest.approx(
        losses[2::3], rel=1e-4
    )
    means = torch.tensor(losses).view(2, 3) @ torch.tensor([11.0, 11, 1]) / 23
    printed = [float(loss) for loss in re.findall(r"epoch \d+  loss (\S+)", out)]
    assert printed == pytest.approx(means.tolist(), abs=1e-4)


@pytest.mark.cpu_build
def test_a_cosine_that_climbs_again_and_parameters_without_decay(tmp_path):
    config, model, data = mlp_job(
        tmp_path,
        schedule={"name": "cosine", "cosine_epochs": 1, "final_lr": 0.01},
        optimizer={"weight_decay": 0.5, "no_decay": ["layers.1"]},
    )
    trainer(config, ranks=2)
    groups = [
        {"params": x.parameters(), "weight_decay": 0.5 * (n != 1)}
        for n, x in enumerate(model.layers)
    ]
    sgd = torch.optim.SGD(groups, 0.1)
    train(
        model, data, sgd, after_step=torch.optim.lr_scheduler.CosineAnnealingLR(sgd, 3, 0.01).step
    )
    assert_close(weights(tmp_path / "job"), model.state_dict())


def test_frozen_batch_norm_in_a_backbone_without_a_head(tmp_path):
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=3)
    data = {"input": torch.randn(7, 3, 16, 16), "labels": torch.arange(7) % 3}
    model(data["input"])
    backbone = {
        name: tensor for name, tensor in model.state_dict().items() if not name.startswith("fc.")
    }
    save_file(backbone, tmp_path / "start.safetensors")
    save_file(data, tmp_path / "rows")
    config = write_config(
        tmp_path / "job.yaml",
        model={"name": "resnet18", "weights": "start.safetensors", "freeze_batch_norm": True},
        data={"format": "tensors", "train": "rows", "val": "rows", "shuffle": False},
        train={"batch_size": 7, "epochs": 2},
        optimizer={"name": "sgd", "lr": 0.01},
    )
    assert (
        "The head is replaced" in trainer(config, "optimizer.lr=0", f"output={tmp_path}/first").out
    )
    trainer(config, ranks=2)
    model.load_state_dict(weights(tmp_path / "first"))
    assert_close({name: model.state_dict()[name] for name in backbone}, backbone, 0)
    for layer in model.eval().modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.requires_grad_(False)
    train(model, data, torch.optim.SGD(model.parameters(), 0.01))
    assert_close(weights(tmp_path / "job"), model.state_dict(), 1e-4)


@pytest.mark.cpu_build
def test_early_stopping_on_validations_every_two_steps(tmp_path):
    config, _, data = mlp_job(
        tmp_path,
        data={"val": tmp_path / "noisy"},
        train={"epochs": 20, "val_every_steps": 2, "monitor": "loss"},
        optimizer={"lr": 0.3},
    )
    save_file(data | {"input": data["input"] + torch.randn(23, 3, 4)}, tmp_path / "noisy")
    trainer(config, f"output={tmp_path}/whole")
    lines = metrics(tmp_path / "whole", "val")
    assert [line["step"] for line in lines] == list(range(2, 61, 2))
    best = lines[0]
    for last in lines:
        best = last if last["loss"] < best["loss"] else best
        if last["step"] - best["step"] == 4:
            break
    assert last is not lines[-1]

    trainer(config, "train.patience=2", f"train.max_steps={last['step'] - 2}")
    assert f"Stopping early at step {last['step']}" in trainer(config, "train.patience=2").out
    assert "and not of 0.1" in trainer(config, "train.patience=2", "optimizer.lr=0.1").out
    assert metrics(tmp_path / "job", "val") == lines[: lines.index(last) + 1]
    with safe_open(tmp_path / "job/best/model.safetensors", "pt") as file:
        assert file.metadata()["step"] == str(best["step"])
    assert (
        f"The best validation, at step {best['step']},"
        in (tmp_path / "job/report.html").read_text()
    )
    assert (
        "The scores are: loss"
        in trainer(config, "train.monitor=f1", f"output={tmp_path}/x", status=2).err
    )


def test_macro_f1_and_detailed_predictions(tmp_path):
    config, model, data = mlp_job(tmp_path, model={"num_classes": 4})
    trainer(config, ranks=2)
    model.load_state_dict(weights(tmp_path / "job"))
    probabilities, labels = model(data["input"]).softmax(1).detach(), data["labels"]
    said = probabilities.argmax(1)
    scores = []
    for label in range(4):
        right = ((said == label) & (labels == label)).sum()
        precision, recall = right / (said == label).sum(), right / (labels == label).sum()
        scores.append((2 * precision * recall / (precision + recall)).nan_to_num().item())
    assert metrics(tmp_path / "job", "val")[-1]["macro_f1"] == pytest.approx(sum(scores) / 4)

    trainer("predict", config, "predict.details=true", ranks=3)
    with (tmp_path / "job/predictions.csv").open() as file:
        titles, *rows = csv.reader(file)
    assert titles == ["file", "class", "probability", "label", "p_0", "p_1", "p_2", "p_3"]
    table = torch.tensor([[float(cell) for cell in row] for row in rows])
    assert table[:, 3].tolist() == labels.tolist()
    torch.testing.assert_close(table[:, 4:], probabilities, atol=1e-5, rtol=0)


@pytest.mark.cpu_build
def test_the_best_by_a_score_of_the_average_is_the_average(tmp_path):
    config, _, _ = mlp_job(tmp_path, train={"ema_decay": 0.5, "monitor": "ema_loss"})
    trainer(config)
    assert_close(weights(tmp_path / "job/best"), weights(tmp_path / "job/ema"), 0)
