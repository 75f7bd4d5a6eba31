"""A job ends alike on any number of ranks, and on GPUs as on the CPU."""

import os
import shutil

import pytest
import torch
from jobs import ON_GPUS, SOURCE, metrics, trainer, write_config
from language import IMAGE, make_model, write_image, write_lines
from peers import mlp_job
from safetensors.torch import load_file, save_file
from scenes import save, scene
from torch import nn
from torchvision.ops import StochasticDepth

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "qwen2_5_vl"]
KEYS = (SOURCE / "tests/reference/vmamba/keys").iterdir()
PRESETS = {path.name.split(".")[0] for path in KEYS}
# The kinks of ReLU turn a difference in rounding into one of gradients.
WITH_RELU = ["resnet18", "resnet50", "upernet"]


def images(folder, name, task="classify", **model):
    """Seven samples. The models keep their published dropout and drop path."""
    for index in range(7):
        pixels, labels = scene(index, (32, 32))
        save(folder / f"set/images/{index}.png", pixels)
        save(folder / f"set/masks/{index}.png", labels)
        save(folder / f"photos/{index % 3}/{index}.png", pixels)
    data = {"format": "masks", "train": "set", "val": "set"}
    if task == "classify":
        data = {"format": "image_folder", "train": "photos", "val": "photos"}
    model |= {"name": name} | ({"dtype": "fp64"} if name in WITH_RELU else {})
    if task == "segment":
        model["num_classes"] = 4
    return write_config(folder / "job.yaml", task=task, model=model, data=data | {"image_size": 32})


def text(folder, family, task, **model):
    make_model(folder / "base", family)
    (folder / "base/tokenizer.json").unlink()
    (folder / "odds.py").write_text(
        "def odds(completion_ids, **_): return [sum(x % 2 for x in y) for y in completion_ids]"
    )
    rows = []
    for index in range(7):
        prompt, answer = list(range(1, index + 3)), list(range(90, 99 - index))
        row = {}
        if family == "qwen2_5_vl" and index % 3 == 0:
            prompt += [259, IMAGE, 260]
            row["images"] = [write_image(folder / f"{index}.png", 60, 90)]
        if task == "sft":
            row |= {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
        else:
            row["prompt_ids"] = prompt
        if task == "dpo":
            row |= {"chosen_ids": answer, "rejected_ids": [7, index]}
        rows.append(row)
    write_lines(folder / "data.jsonl", rows)
    more = {"grpo": {"rewards": ["odds.py:odds"], "max_new_tokens": 4}} if task == "grpo" else {}
    return write_config(
        folder / "job.yaml",
        task=task,
        model={"name": "causal_lm", "weights": "base"} | model,
        data={"train": "data.jsonl", "val": "data.jsonl"},
        **more,
    )


def ending(job, output, *settings, ranks=1):
    """The losses, and the weights."""
    trainer(job, "train.epochs=3", "train.log_every=1", *settings, f"output={output}", ranks=ranks)
    lines = metrics(output, "train") + metrics(output, "val")
    weights = {}
    for path in output.glob("*.safetensors"):
        weights |= load_file(path)
    values = torch.cat([weights[name].flatten().double() for name in sorted(weights)])
    shutil.rmtree(output)  # A large model leaves gigabytes.
    return [line["loss"] for line in lines], values


def gaps(job, *settings, ranks, split=()):
    """How far the losses and the weights end from those of one process on the CPU, at worst and
    as parts of them. `split` holds more settings for all runs but that one."""
    losses, weights = ending(job, job.parent / "one", *settings, "distributed.backend=shm")
    of_losses, of_weights = [], []
    for count in ranks:
        found = ending(job, job.parent / f"on-{count}", *settings, *split, ranks=count)
        # GRPO's loss may be zero but for rounding.
        of_losses += [abs(a - b) / max(abs(b), 0.01) for a, b in zip(found[0], losses, strict=True)]
        of_weights.append((found[1] - weights).norm() / weights.norm())
    worst = [torch.tensor(each).max().item() for each in (of_losses, of_weights)]
    print(*settings, "losses {:.2g}, weights {:.2g}".format(*worst))
    return worst


def assert_alike(job, *settings, **options):
    assert gaps(job, *settings, **options) == pytest.approx([0, 0], abs=1e-4)


SMALL = {
    "mlp": lambda at: images(at, "mlp"),
    "resnet18": lambda at: images(at, "resnet18"),
    "vmamba": lambda at: images(at, "vmamba_tiny_s1l8", width=8),
    "vm_unet": lambda at: images(at, "vm_unet", "segment", width=8),
    "upernet": lambda at: images(at, "upernet", "segment", width=8, head_channels=8),
    "sft": lambda at: text(at, "qwen2_5_vl", "sft"),
    "dpo": lambda at: text(at, "mistral", "dpo"),
    "grpo": lambda at: text(at, "qwen3", "grpo"),
}


@pytest.mark.parametrize("name", SMALL)
def test_default_settings(tmp_path, name):
    """The numbers of ranks take turns."""
    assert_alike(SMALL[name](tmp_path), ranks=[2 + (list(SMALL).index(name) + ON_GPUS) % 2])


@pytest.mark.skipif("LOCKSTEP_EVERY_MODEL" not in os.environ, reason="takes a long time")
@pytest.mark.parametrize(
    ("name", "task"),
    [(name, "classify") for name in ["mlp", "resnet18", "resnet50", "vmamba", *sorted(PRESETS)]]
    + [(name, "segment") for name in ["vm_unet", "upernet"]]
    + [(family, task) for family in FAMILIES for task in ["sft", "dpo", "grpo"]],
)
def test_default_settings_of_every_model_at_its_published_size(tmp_path, name, task):
    job = (text if name in FAMILIES else images)(tmp_path, name, task)
    ranks = [1, 2, 3] if ON_GPUS else [2, 3]
    only_at_the_end = "train.val_every_steps=100"  # Each validation saves the whole model.
    of_losses, of_weights = gaps(job, only_at_the_end, ranks=ranks)
    assert of_weights < 1e-4
    if not of_losses < 1e-4:
        # Adam takes a whole step for a gradient that is only rounding, and a deep model shows it.
        assert name in [*PRESETS, "vmamba"]
        assert_alike(job, only_at_the_end, "model.dtype=fp64", ranks=ranks)


SGD = ["optimizer:={name: sgd, lr: 0.1}", "train.batch_size=5"]
RECOMPUTED = ["train.micro_batch_size=1", "train.activation_checkpointing=true"]


@pytest.mark.parametrize("key", ["model.dropout=0.5", "train.mixup=1", "train.cutmix=1"])
def test_a_samples_draws_are_the_same_in_any_micro_batch(tmp_path, key):
    job, *_ = mlp_job(tmp_path, train={"class_weights": [1, 2, 3, 4]})
    assert_alike(job, key, ranks=[3], split=RECOMPUTED)
    noisy, _ = ending(job, tmp_path / "noisy", key)
    assert noisy != pytest.approx(ending(job, tmp_path / "plain")[0], rel=1e-3)


@pytest.mark.parametrize("task", ["sft", "grpo"])
def test_the_dropout_of_adapters_follows_the_sample(tmp_path, task):
    job = text(tmp_path, "qwen2_5_vl", task, lora={"targets": ["all-linear"], "dropout": 0.5})
    assert_alike(job, *SGD, ranks=[3], split=RECOMPUTED)


def test_the_dropout_of_a_script_follows_the_sample(tmp_path):
    torch.manual_seed(0)
    noise = [nn.Dropout(0.3), nn.Dropout(0.3, inplace=True), nn.Dropout2d(0.3)]
    noise += [nn.Dropout2d(0.3, inplace=True), StochasticDepth(0.3, "row")]
    model = nn.Sequential(nn.Conv2d(2, 4, 1), *noise, nn.Flatten(), nn.Linear(24, 3))
    torch.jit.script(model).save(tmp_path / "model.pt")
    data = {"input": torch.randn(11, 2, 2, 3), "labels": torch.arange(11) % 3}
    save_file(data, tmp_path / "data.safetensors")
    job = write_config(
        tmp_path / "job.yaml",
        model={"name": "torchscript", "weights": "model.pt"},
        data={"format": "tensors", "train": "data.safetensors"},
    )
    assert_alike(job, *SGD, ranks=[3])


@pytest.mark.cpu_build
def test_mixup_gives_a_pair_one_weight_for_its_inputs_and_labels(tmp_path):
    job, model, data = mlp_job(tmp_path, train={"mixup": 2, "batch_size": 2})
    (first, _), moved = ending(job, tmp_path / "out", "train.max_steps=1", ranks=2)
    x, y = data["input"][:2], data["labels"][:2]

    def loss_at(own):
        logits = model(own * x + (1 - own) * x.flip(0))
        losses = [nn.functional.cross_entropy(logits, labels) for labels in (y, y.flip(0))]
        return own * losses[0] + (1 - own) * losses[1]

    def error_at(own):
        named = dict(sorted(model.named_parameters()))
        gradients = torch.autograd.grad(loss_at(own), list(named.values()))
        stepped = [(p - 0.1 * g).flatten() for p, g in zip(named.values(), gradients, strict=True)]
        return (torch.cat(stepped) - moved).abs().max().item()

    own = min((step / 500 for step in range(501)), key=error_at)
    assert 0.02 < own < 0.98
    assert error_at(own) < 2e-4
    assert first == pytest.approx(loss_at(own).item(), rel=1e-3)
