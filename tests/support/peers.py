"""What the trainer should have computed, in one process of Python PyTorch."""

import os

import torch
from jobs import BUILD, on_ranks, run, write_config
from safetensors.torch import load_file, save_file
from torch import nn

torch.set_num_threads(1)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(12, 40), nn.Linear(40, 30), nn.Linear(30, 4)])

    def forward(self, x):
        x = x.flatten(1)
        for layer in self.layers[:-1]:
            x = nn.functional.gelu(layer(x))
        return self.layers[-1](x)


def mlp_job(folder, samples=23, **sections):
    """Returns the config's path, the model as it starts, and the data."""
    torch.manual_seed(0)
    model = Mlp()
    data = {"input": torch.randn(samples, 3, 4), "labels": torch.arange(samples) % 4}
    save_file(model.state_dict(), folder / "start.safetensors")
    save_file(data, folder / "data.safetensors")
    path = folder / "data.safetensors"
    config = {
        "model": {"name": "mlp", "hidden": [40, 30], "weights": folder / "start.safetensors"},
        "data": {"format": "tensors", "train": path, "val": path, "shuffle": False},
        "train": {"epochs": 2, "batch_size": 11, "log_every": 1},
        "optimizer": {"name": "sgd", "lr": 0.1},
    }
    for name, section in sections.items():
        config[name] = config.get(name, {}) | section
    return write_config(folder / "job.yaml", **config), model, data


def train(
    model,
    data,
    optimizer,
    epochs=2,
    batch=11,
    clip=None,
    smoothing=0,
    after_step=None,
    class_weights=None,
):
    losses = []
    for _ in range(epochs):
        for x, y in zip(data["input"].split(batch), data["labels"].split(batch), strict=True):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(
                model(x), y, class_weights, label_smoothing=smoothing
            )
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            if after_step:
                after_step()
            losses.append(loss.item())
    return losses


def assert_close(found, expected, tolerance=1e-5):
    """For each tensor, max |error| ≤ tolerance · max |expected|."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        error = (found[name].double() - tensor.double()).abs().max()
        assert error <= tolerance * tensor.double().abs().max(), name


def weights(folder):
    return load_file(folder / "model.safetensors")


def probe(command, source, folder, ranks=1):
    run(*on_ranks(ranks), BUILD / "tests/probe", command, source, folder / "probed.safetensors")
    return load_file(folder / "probed.safetensors")


def from_hub(name):
    """The folder of a public model. Outside CI, it skips the test where that cannot be had."""
    import pytest
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["*.json", "model.safetensors", "*.jinja"])
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"cannot download {name}: {error}")
