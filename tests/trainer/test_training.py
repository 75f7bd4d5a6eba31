"""The trainer against one process of Python PyTorch."""

import gzip
import json

import pytest
import torch
import torchvision
from jobs import ON_GPUS, SOURCE, metrics, trainer, write_config
from peers import assert_close, mlp_job, probe, train, weights
from safetensors.torch import load_file, save_file


# 23 samples in batches of 11: nothing divides, and the last batch leaves ranks empty.
@pytest.mark.parametrize("sharding", ["none", "optimizer", "full"])
@pytest.mark.parametrize(
    ("ranks", "backend"),
    [(1, "nccl"), (2, "nccl"), (3, "nccl")]
    if ON_GPUS
    else [(1, "shm"), (2, "shm"), (3, "shm"), (2, "mpi"), (3, "mpi")],
)
def test_any_ranks_backend_and_sharding_equal_pytorch(tmp_path, ranks, backend, sharding):
    config, model, data = mlp_job(
        tmp_path,
        train={"sharding": sharding, "micro_batch_size": 3},
        optimizer={"momentum": 0.9, "weight_decay": 0.01},
        distributed={"backend": backend, "bucket_mb": 0.002},
    )
    trainer(config, ranks=ranks)
    sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    losses = train(model, data, sgd)
    assert_close(weights(tmp_path / "job"), model.state_dict())

    lines = metrics(tmp_path / "job", "train")
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-4)
    assert [(line["step"], line["count"]) for line in lines] == list(enumerate([11, 11, 1] * 2, 1))
    logits = model(data["input"])
    first, last = metrics(tmp_path / "job", "val")
    assert (first["step"], last["step"], last["count"]) == (3, 6, 23)
    assert last["accuracy"] == (logits.argmax(1) == data["labels"]).sum().item() / 23
    loss = torch.nn.functional.cross_entropy(logits, data["labels"]).item()
    assert last["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("sharding", ["none", "optimizer", "full"])
def test_adamw_with_the_whole_recipe(tmp_path, sharding):
    config, model, data = mlp_job(
        tmp_path,
        model={"freeze": ["layers.0.bias"]},
        train={
            "sharding": sharding,
            "clip_norm": 0.3,
            "label_smoothing": 0.1,
            "ema_decay": 0.5,
            "activation_checkpointing": True,
        },
        optimizer={
            "name": "adamw",
            "lr": 0.01,
            "weight_decay": 0.5,
            "decay_vectors": False,
            "lr_scales": {"layers.2": 3},
        },
        schedule={"name": "cosine"},
    )
    trainer(config, ranks=2)
    model.layers[0].bias.requires_grad = False
    groups = [
        {"params": [p], "lr": 0.03 if "2" in name else 0.01, "weight_decay": 0.5 * (p.dim() > 1)}
        for name, p in model.named_parameters()
    ]
    adamw = torch.optim.AdamW(groups)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adamw, 6)
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def after_step():
        cosine.step()
        for name, tensor in model.state_dict().items():
            average[name].lerp_(tensor, 0.5)

    train(model, data, adamw, clip=0.3, smoothing=0.1, after_step=after_step)
    assert_close(weights(tmp_path / "job"), model.state_dict(), 1e-4)
    assert_close(weights(tmp_path / "job/ema"), average, 1e-4)


def test_synchronised_batch_norm_in_torchvisions_resnet(tmp_path):
    # With this seed no ReLU's input is within 1e-5 of 0, where rounding would decide its gradient.
    torch.manual_seed(17)
    model = torchvision.models.resnet18(num_classes=3)
    data = {"input": torch.randn(7, 3, 40, 40), "labels": torch.arange(7) % 3}
    save_file(model.state_dict(), tmp_path / "start.safetensors")
    save_file(data, tmp_path / "data.safetensors")
    config = write_config(
        tmp_path / "job.yaml",
        model={"name": "resnet18", "weights": "start.safetensors", "sync_batch_norm": True},
        data={"format": "tensors", "train": "data.safetensors", "shuffle": False},
        train={"batch_size": 7},
        optimizer={"name": "sgd", "lr": 0.01},
    )
    trainer(config, ranks=3)
    train(model, data, torch.optim.SGD(model.parameters(), 0.01), epochs=1)
    assert_close(weights(tmp_path / "job"), model.state_dict(), 1e-3)


def test_the_loss_scaler_follows_pytorchs(tmp_path):
    torch.manual_seed(0)
    inputs = torch.randn(9, 5, 200)
    inputs[[2, 3, 7], 0, 0] = float("inf")
    save_file({"inputs": inputs}, tmp_path / "inputs.safetensors")
    weight = torch.ones(200, requires_grad=True)
    adamw = torch.optim.AdamW([weight], 0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=2)
    history = []
    for batch in inputs:
        adamw.zero_grad()
        scaler.scale((batch * weight).square().sum() / 5).backward()
        scaler.step(adamw)
        scaler.update()
        history.append(torch.cat([torch.tensor([scaler.get_scale()]), weight.detach()]))
    for found in probe("scaler", tmp_path / "inputs.safetensors", tmp_path, ranks=2).values():
        torch.testing.assert_close(found, torch.stack(history))


@pytest.mark.parametrize(
    "setting",
    [
        "train.precision=bf16",
        "train.precision=fp16",
        "model.dtype=bf16",
        "distributed.compression=bf16",
    ],
)
def test_sixteen_bits_stay_near_fp32(tmp_path, setting):
    config, model, data = mlp_job(tmp_path, train={"epochs": 60, "batch_size": 23})
    trainer(config, setting, ranks=2)
    losses = train(model, data, torch.optim.SGD(model.parameters(), 0.1), epochs=60, batch=23)
    found = metrics(tmp_path / "job", "train")[-1]["loss"]
    assert found != pytest.approx(losses[-1], rel=1e-6)
    # fp16 skips its first steps, while the scale comes down.
    assert losses[-1] * 0.95 < found < losses[-8]


@pytest.mark.cpu_build
def test_the_default_job_from_anywhere(tmp_path):
    result = trainer(ranks=2, cwd=tmp_path)
    assert metrics(tmp_path / "runs/default", "val")[-1]["accuracy"] >= 0.8
    assert "images/s" in result.out
    assert "\r" not in result.out


@pytest.mark.parametrize("extra", [[], ["model.family=vanilla", "train.precision=bf16"]])
def test_a_shuffled_vmamba_is_the_same_on_any_ranks(tmp_path, extra):
    job = ["model.width=8", "optimizer.name=sgd", "train.max_steps=3", "train.batch_size=2"]
    for ranks in (1, 3):
        trainer(*job, *extra, "data.val=null", f"output={tmp_path}/{ranks}", ranks=ranks)
    assert_close(weights(tmp_path / "3"), weights(tmp_path / "1"), 5e-2 if extra else 1e-4)


def test_eval_and_the_best_weights_give_the_logged_scores(tmp_path):
    config, _, _ = mlp_job(tmp_path, train={"epochs": 6}, optimizer={"lr": 2})
    trainer(config, ranks=2)
    logged = metrics(tmp_path / "job", "val")
    trainer("eval", config, ranks=3)
    trainer("eval", config, f"model.weights={tmp_path}/job/best/model.safetensors")
    *_, final, best = (
        {key: line[key] for key in logged[0]} for line in metrics(tmp_path / "job", "val")
    )
    assert final == pytest.approx(logged[-1])
    assert best == pytest.approx(max(logged, key=lambda line: line["accuracy"]))


def test_a_trace_has_every_phase_and_bucket(tmp_path):
    config, _, _ = mlp_job(tmp_path, train={"trace_steps": 2}, distributed={"bucket_mb": 0.002})
    trainer(config, "train.sharding=optimizer", ranks=2)
    events = json.loads((tmp_path / "job/trace.json").read_text())["traceEvents"]
    names = [event["name"] for event in events if event["pid"] == 2]
    for name in ["data", "forward", "backward", "optimizer"]:
        assert names.count(name) == (4 if ON_GPUS else 2)  # A GPU has a track of its own.
    assert len({name for name in names if "reduce_scatter" in name}) == 2


@pytest.mark.cpu_build
def test_bad_input_gives_one_message_and_status_2(tmp_path):
    config, _, _ = mlp_job(tmp_path)
    data = load_file(tmp_path / "data.safetensors")
    save_file({"input": data["input"]}, tmp_path / "unlabelled")
    save_file(data | {"labels": data["labels"] - 1}, tmp_path / "negative")
    images = (SOURCE / "configs/fashion-mnist/t10k-images-idx3-ubyte.gz").read_bytes()
    (tmp_path / "cut-images").write_bytes(images[:5000])
    (tmp_path / "lone-images").write_bytes(gzip.decompress(images))
    for said, *overrides in [
        ('Did you mean "optimizer.lr"', "optimizer.learing_rate=1"),
        ('no tensor "labels"', f"data.val={tmp_path}/unlabelled"),
        ("label 0 is -1", f"data.train={tmp_path}/negative"),
        ("but the data has 4", "model.num_classes=3"),
        ("layers.0.weight is [7, 12] here", "model.hidden=[7,30]"),
        ("cut short", "data.format=idx", f"data.train={tmp_path}/cut-images"),
        ("labels file is not beside it", "data.format=idx", f"data.train={tmp_path}/lone-images"),
        ("fits no parameter", "model.freeze=[encoder]"),
        *([] if ON_GPUS else [("nccl backend", "distributed.backend=nccl")]),
    ]:
        result = trainer(config, *overrides, ranks=2, status=2)
        assert result.err.count(said) == 1, result.err
        assert "frame #" not in result.err
    assert not (tmp_path / "job").exists()


def test_running_out_of_memory_names_the_settings_that_help(tmp_path):
    config, _, _ = mlp_job(tmp_path, model={"hidden": [1e6, 1e6], "weights": None})
    assert "train.sharding=full" in trainer(config, status=1).err
