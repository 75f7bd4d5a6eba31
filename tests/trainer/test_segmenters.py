"""VM-UNet and UPerNet against their authors' numbers, PyTorch and transformers."""

import copy
import re

import numpy as np
import pytest
import torch
from jobs import SOURCE, metrics, trainer, write_config
from peer_vm_unet import VmUnet
from peers import assert_close, probe, weights
from PIL import Image
from safetensors.torch import load_file, save_file
from segmenters import Backbone, UperNet, dice_loss, segment_loss

REFERENCE = SOURCE / "tests/reference/vm_unet.safetensors"
SMALL = {"width": 8, "depths": [1, 1, 1, 1], "decoder_depths": [1, 1, 1, 1], "d_state": 16}
UPERNET = {"name": "upernet", "backbone": "vanilla_vmamba_tiny", "width": 8, "depths": [1] * 4}
UPERNET |= {"d_state": 2, "head_channels": 12, "dropout": 0, "drop_path": 0, "num_classes": 5}
# Under plain SGD a weight moves by this times its gradient, and so far that no digit of it is lost.
RATE = 1000


def under(prefix, tensors):
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def one_step_job(folder, model, start, images, labels, **sections):
    save_file(start, folder / "start.safetensors")
    save_file({"input": images, "labels": labels}, folder / "data.safetensors")
    config = {
        "task": "segment",
        "model": {"drop_path": 0, "weights": "start.safetensors"} | model,
        "data": {"format": "tensors", "train": "data.safetensors"},
        "train": {"batch_size": len(images), "log_every": 1},
        "optimizer": {"name": "sgd", "lr": RATE},
    }
    return write_config(folder / "job.yaml", **config | sections)


def gradients(folder, start):
    return {name: (start[name] - value) / RATE for name, value in weights(folder).items()}


def assert_gradients_close(found, expected):
    """One that is zero but for rounding is held to the scale of the others."""
    floor = 1e-3 * max(tensor.abs().max() for tensor in expected.values())
    for name, tensor in expected.items():
        assert (found[name] - tensor).abs().max() <= 1e-4 * max(tensor.abs().max(), floor), name


def random_labels(shape, classes):
    labels = torch.randint(classes, shape, dtype=torch.uint8)
    labels[torch.rand(shape) < torch.linspace(0, 1, shape[0]).view(-1, 1, 1)] = 255
    return labels


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, ["train.micro_batch_size=1"]),
        (2, ["train.activation_checkpointing=true"]),
        (3, ["train.sharding=full", "train.activation_checkpointing=true"]),
    ],
)
def test_vm_unet_has_its_authors_loss_and_gradients(tmp_path, ranks, settings):
    known = load_file(REFERENCE)
    start = under("weight.", known)
    model = {"name": "vm_unet", "num_classes": 1, **SMALL}
    job = one_step_job(tmp_path, model, start, known["input"], known["target"])
    trainer(job, "segment.dice_weight=1", *settings, ranks=ranks)
    assert metrics(tmp_path / "job", "train")[0]["loss"] == pytest.approx(1.3838975, rel=1e-5)
    found = gradients(tmp_path / "job", start)
    assert_gradients_close(found, under("grad.", known))
    norms = torch.stack([found[name].norm() for name in sorted(found)])
    torch.testing.assert_close(norms, known["grad_norms"].float(), rtol=1e-4, atol=1e-7)


@pytest.mark.cpu_build
def test_vm_unet_has_its_authors_logits_and_size(tmp_path):
    known = load_file(REFERENCE)
    assert_close(probe("vm_unet", REFERENCE, tmp_path), {"logits": known["logits"]}, 1e-4)
    twin = VmUnet(**SMALL)
    twin.load_state_dict(under("weight.", known))
    assert_close({"logits": twin(known["input"])}, {"logits": known["logits"]}, 1e-4)
    job = one_step_job(tmp_path, {}, {"x": torch.ones(1)}, known["input"], known["target"])
    out = trainer("check", job, "model:={name: vm_unet, num_classes: 1}").out
    assert "27427561 parameters" in out


@pytest.mark.parametrize(
    ("ranks", "dice", "settings"),
    [(3, 0.7, ["train.sharding=full"]), (2, 0, ["train.micro_batch_size=1"])],
)
def test_several_classes_with_weights_and_ignored_pixels(tmp_path, ranks, dice, settings):
    torch.manual_seed(0)
    sizes = {"width": 12, "depths": [1, 2, 1], "decoder_depths": [2, 1, 1], "d_state": 3}
    twin = VmUnet(**sizes, num_classes=4)
    # One class is in no mask.
    images, labels = torch.randn(5, 3, 32, 48), random_labels((5, 32, 48), 3)
    labels[labels == 2] = 3
    start = copy.deepcopy(twin.state_dict())
    model = {"name": "vm_unet", "num_classes": 4, **sizes}
    job = one_step_job(tmp_path, model, start, images, labels, segment={"dice_weight": dice})
    trainer(job, "train.class_weights=[1, 0.25, 3, 2]", *settings, ranks=ranks)
    loss = segment_loss(twin(images), labels, dice, torch.tensor([1, 0.25, 3, 2]))
    loss.backward()
    assert metrics(tmp_path / "job", "train")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = {name: tensor.grad for name, tensor in twin.named_parameters()}
    assert_gradients_close(gradients(tmp_path / "job", start), expected)
    if dice:
        error = trainer(job, "train.micro_batch_size=2", f"output={tmp_path}/x", status=2).err
        assert "train.micro_batch_size: the Dice of several classes" in error


def test_binary_dice_is_a_mean_over_images_whatever_their_weights(tmp_path):
    torch.manual_seed(0)
    # At width 8 the last LayerNorm has 2 channels, and PyTorch's own rounding exceeds 1e-4.
    sizes = SMALL | {"width": 16}
    twin = VmUnet(**sizes)
    images, labels = torch.randn(5, 3, 32, 32), random_labels((5, 32, 32), 2)
    start = copy.deepcopy(twin.state_dict())
    job = one_step_job(
        tmp_path, {"name": "vm_unet", "num_classes": 1, **sizes}, start, images, labels
    )
    settings = [
        "train.class_weights=[1, 10]",
        "train.micro_batch_size=2",
        "data.ignore_values=[255]",
    ]
    trainer(job, "segment.dice_weight=1", *settings, ranks=2)
    logits, truth, kept = twin(images)[:, 0], (labels == 1).float(), labels != 255
    pixel_weights = kept * (1 + 9 * truth)
    entropy = torch.nn.functional.binary_cross_entropy_with_logits(
        logits, truth, pixel_weights, reduction="sum"
    )
    loss = entropy / pixel_weights.sum() + dice_loss(logits.masked_fill(~kept, -99)[:, None], truth)
    loss.backward()
    assert metrics(tmp_path / "job", "train")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    expected = {name: tensor.grad for name, tensor in twin.named_parameters()}
    assert_gradients_close(gradients(tmp_path / "job", start), expected)


@pytest.mark.parametrize(
    ("samples", "settings"),
    [
        (7, ["segment.avg_non_ignore=false"]),
        (5, ["train.sharding=full", "train.activation_checkpointing=true"]),
    ],
)
def test_upernet_on_3_ranks_equals_transformers_in_one_process(tmp_path, samples, settings):
    torch.manual_seed(0)
    twin = UperNet(8, 2, 12, 5)
    start = twin.published()
    images, labels = torch.randn(samples, 3, 64, 96), random_labels((samples, 64, 96), 5)
    job = one_step_job(tmp_path, UPERNET, start, images, labels)
    trainer(job, *settings, ranks=3)

    twin.double()
    main, auxiliary = (segment_loss(logits, labels) for logits in twin(images.double()))
    loss = main + 0.4 * auxiliary
    if "segment.avg_non_ignore=false" in settings:
        loss = loss * (labels != 255).double().mean()
    loss.backward()
    assert metrics(tmp_path / "job", "train")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    torch.optim.SGD(twin.parameters(), RATE).step()
    expected, found = twin.published(), weights(tmp_path / "job")
    assert found.keys() == expected.keys()
    buffers = [name for name in expected if re.search("running|tracked", name)]
    assert_close(*({name: side[name] for name in buffers} for side in (found, expected)), 1e-4)
    moves = {name: (start[name] - expected[name]) / RATE for name in expected.keys() - buffers}
    assert_gradients_close(gradients(tmp_path / "job", start), moves)

    trainer(
        "predict",
        job,
        f"model.weights={tmp_path}/start.safetensors",
        f"data.val={tmp_path}/data.safetensors",
        *settings,
        ranks=2,
    )
    twin.load_state_dict(dict(zip(twin.state_dict(), start.values(), strict=True)))
    said = [np.array(Image.open(tmp_path / f"job/predictions/{n}.png")) for n in range(samples)]
    assert (np.stack(said) == twin.eval()(images.double())[0].argmax(1).numpy()).mean() > 0.9999


def test_a_batch_that_is_wholly_ignored_changes_nothing(tmp_path):
    start = VmUnet(**SMALL, num_classes=3).state_dict()
    labels = torch.full((3, 32, 32), 255)
    labels[2] = random_labels((1, 32, 32), 3)
    model = {"name": "vm_unet", "num_classes": 3, **SMALL}
    job = one_step_job(tmp_path, model, start, torch.randn(3, 3, 32, 32), labels)
    first_two = ["data.shuffle=false", "train.batch_size=2", "train.max_steps=1"]
    trainer(job, "segment.dice_weight=1", *first_two, ranks=2)
    assert_close(weights(tmp_path / "job"), start, 0)


def published_classifier(name):
    """Random tensors with the names and shapes of that file, narrowed to save time."""
    tensors = {}
    for line in (SOURCE / f"tests/reference/vmamba/keys/{name}.txt").read_text().splitlines():
        key, shape = line.split(maxsplit=1)
        tensors[key] = torch.rand([int(size) for size in re.findall(r"\d+", shape)]).half()
    return tensors


@pytest.mark.cpu_build
def test_vm_unet_starts_from_vmamba_s_as_upstream_does(tmp_path):
    source = published_classifier("vanilla_vmamba_small.legacy")
    torch.save({"model": source}, tmp_path / "vmamba_small.pth")
    model = {"name": "vm_unet", "num_classes": 1, "weights": "vmamba_small.pth"}
    images, labels = torch.zeros(1, 3, 32, 32), random_labels((1, 32, 32), 2)
    job = one_step_job(tmp_path, model, {"x": torch.ones(1)}, images, labels)
    out = trainer(job, "optimizer.lr=0").out
    assert "117 tensors of the encoder and 91 of the decoder" in out
    assert "14 stay fresh" in out
    saved = under("vmunet.", weights(tmp_path / "job"))
    assert len(saved) == 222
    for name, tensor in saved.items():
        mirrored = re.sub(r"layers_up\.(\d)", lambda stage: f"layers.{3 - int(stage[1])}", name)
        is_fresh = "upsample" in name or "final" in name
        assert is_fresh or torch.equal(tensor, source[mirrored].float()), name
    error = trainer(job, "model.d_state=8", f"output={tmp_path}/x", status=2).err
    assert "do not fit the model" in error


@pytest.mark.cpu_build
def test_starting_from_a_classifier_and_from_other_classes(tmp_path):
    source = {k: v for k, v in Backbone(8, 2).state_dict().items() if "outnorm" not in k}
    start = source | {"classifier.head.weight": torch.ones(9, 64)}
    images, labels = torch.randn(2, 6, 32, 32), random_labels((2, 32, 32), 3)
    job = one_step_job(tmp_path, UPERNET, start, images, labels, optimizer={"lr": 0})
    assert f"fills {len(source)} tensors of the backbone" in trainer(job).out
    first = weights(tmp_path / "job")
    source["patch_embed.0.weight"] = source["patch_embed.0.weight"].repeat(1, 2, 1, 1) / 2
    assert_close({name: first[f"backbone.{name}"] for name in source}, source, 1e-6)

    trained = f"model.weights={tmp_path}/job/model.safetensors"
    out = trainer(job, trained, "model.num_classes=3", f"output={tmp_path}/next").out
    assert "decode_head.conv_seg.weight" in out and "auxiliary_head.conv_seg.bias" in out
    second = weights(tmp_path / "next")
    kept = [name for name in first if name.endswith("weight") and "conv_seg" not in name]
    assert_close(*({name: side[name] for name in kept} for side in (second, first)), 0)
    scoring = [
        f"model.weights={tmp_path}/start.safetensors",
        f"data.val={tmp_path}/data.safetensors",
    ]
    assert "no weights of this segmenter" in trainer("eval", job, *scoring, status=2).err
