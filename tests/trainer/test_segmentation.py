"""Masks as they are shipped, augmentation, scores and pictures, against NumPy and PyTorch."""

import csv
import html
import json
import os
import re
import signal

import numpy as np
import pytest
import tifffile
import torch
from jobs import (
    SOURCE,
    TRAINER,
    checkpoints,
    descendants,
    finish,
    metrics,
    on_ranks,
    program,
    run,
    start,
    trainer,
    wait_until,
    write_config,
)
from peer_vm_unet import VmUnet
from peers import assert_close, weights
from PIL import Image
from safetensors.torch import load_file, save_file
from segmenters import miou, segment_loss
from torch.nn import functional as F
from torchvision.transforms import functional as T

TINY = {"width": 8, "depths": [1, 1], "decoder_depths": [1, 1], "d_state": 1}
SIZES = [(40, 56), (33, 21), (64, 64), (17, 90), (50, 47)]
COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0], [224, 224, 192]], np.uint8)


def scene(index, size):
    """An image, and its labels from 0 to 2 in blocks, with 3 for those to ignore."""
    random = np.random.default_rng(index)
    blocks = Image.fromarray(random.integers(4, size=(5, 6), dtype=np.uint8))
    labels = np.array(blocks.resize(size[::-1], Image.NEAREST))
    return random.integers(256, size=(*size, 3), dtype=np.uint8) // 2 + COLOURS[labels] // 2, labels


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tif":
        return tifffile.imwrite(path, pixels, compression="zlib")
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path)


def stored(labels, values, dtype=np.uint8):
    return np.array(values, dtype)[labels]


def with_palette(places, colours):
    image = Image.fromarray(places)
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


def make_job(folder, classes=3, image="images/{}.png", mask="masks/{}.png", encode=None, **data):
    """Returns the config, the model that it starts from, and the scenes."""
    scenes = {f"n{index}": scene(index, size) for index, size in enumerate(SIZES)}
    for name, (pixels, labels) in scenes.items():
        save(folder / "set" / image.format(name), pixels)
        save(
            folder / "set" / mask.format(name),
            (encode or (lambda x: stored(x, [0, 1, 2, 255])))(labels),
        )
    torch.manual_seed(1)
    twin = VmUnet(**TINY, num_classes=classes)
    save_file(twin.state_dict(), folder / "start.safetensors")
    config = write_config(
        folder / "job.yaml",
        task="segment",
        model={"name": "vm_unet", "num_classes": classes, "weights": "start.safetensors", **TINY},
        data={"format": "masks", "train": "set", "val": "set", "image_size": 32} | data,
        train={"batch_size": 4},
    )
    return config, twin.eval(), scenes


def class_pixels(folder):
    with (folder / "job/per_class.csv").open() as file:
        return [int(row["pixels"]) for row in csv.DictReader(file)]


def normalised(pixels, size=None):
    image = Image.fromarray(pixels)
    tensor = T.to_tensor(image.resize(size[::-1], Image.BILINEAR) if size else image)
    return T.normalize(tensor, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None]


def predicted(folder, name):
    return np.array(Image.open(folder / f"job/predictions/{name}.png"))


GREY_RAMP = np.arange(256).repeat(3)
LAYOUTS = {
    "voc": dict(
        image="JPEGImages/{}.jpg",
        mask="SegmentationClass/{}.png",
        encode=lambda x: with_palette(stored(x, [0, 1, 2, 255]), GREY_RAMP[::-1]),
        val="set/ImageSets/Segmentation/val.txt",
        images="../../JPEGImages/*",
        masks="../../SegmentationClass/*",
    ),
    "ade20k": dict(
        image="images/validation/{}.jpg",
        mask="annotations/validation/{}.png",
        encode=lambda x: stored(x, [1, 2, 3, 0]),
        val="set/images/validation/",
        images="*",
        masks="../../annotations/{split}/*",
        reduce_zero_label=True,
    ),
    "cityscapes": dict(
        image="leftImg8bit/val/bonn/{}_leftImg8bit.png",
        mask="gtFine/val/bonn/{}_gtFine_labelIds.png",
        encode=lambda x: stored(x, [7, 8, 11, 4]),
        val="set/leftImg8bit/val",
        images="*_leftImg8bit",
        masks="../../gtFine/{split}/*_gtFine_labelIds",
        mask_values=[7, 8, 11],
        ignore_values=[0, 4],
    ),
    "colours": dict(
        encode=lambda x: Image.fromarray(COLOURS[x]).convert("RGBA"),
        mask_values={"#000000": 0, "#800000": 1, "#008000": 2},
        ignore_values=["#e0e0c0"],
    ),
    "colours in a palette": dict(
        encode=lambda x: with_palette(3 - x, COLOURS[::-1]),
        mask_values=["#000000", "#800000", "#008000"],
        ignore_values=["#e0e0c0"],
    ),
    "grey as RGB": dict(encode=lambda x: stored(x, [[0] * 3, [1] * 3, [2] * 3, [255] * 3])),
    "16-bit PNG": dict(
        encode=lambda x: stored(x, [0, 300, 40000, 65535], np.uint16),
        mask_values=[0, 300, 40000],
        ignore_values=[65535],
    ),
    "signed TIFF": dict(
        mask="masks/{}.tif", encode=lambda x: stored(x, [0, 1, 2, -1], np.int16), ignore_values=[-1]
    ),
    "isic": dict(classes=1, encode=lambda x: stored(x, [0, 255, 0, 0])),
    "one folder": dict(
        classes=1,
        image="{}.jpg",
        mask="{}_segmentation.png",
        encode=lambda x: Image.fromarray(x == 1),
        images="*",
        masks="*_segmentation",
    ),
    "white first": dict(
        classes=1, encode=lambda x: with_palette(stored(x, [1, 0, 1, 1]), [255] * 3 + [0] * 3)
    ),
    "optimised": dict(
        encode=lambda x: with_palette(3 - x, np.repeat([255, 2, 1, 0], 3)),
    ),
    "boolean TIFF": dict(classes=1, mask="masks/{}.tif", encode=lambda x: x == 1),
    "1 bit and a threshold": dict(
        classes=1, encode=lambda x: Image.fromarray(x == 1), mask_threshold=128
    ),
    "red and a threshold": dict(
        classes=1, encode=lambda x: COLOURS[(x == 1) * 1], mask_threshold=128
    ),
    "smoothed": dict(classes=1, encode=lambda x: stored(x, [3, 200, 127, 0]), mask_threshold=128),
}


@pytest.mark.cpu_build
@pytest.mark.parametrize("layout", LAYOUTS)
def test_masks_as_they_are_shipped(tmp_path, layout):
    config, _, scenes = make_job(tmp_path, **LAYOUTS[layout])
    if layout == "voc":
        (tmp_path / "set/SegmentationClass/n0.png").unlink()
        del scenes["n0"]
        (tmp_path / "set/ImageSets/Segmentation").mkdir(parents=True)
        (tmp_path / "set/ImageSets/Segmentation/val.txt").write_text("\ufeff" + "\r\n".join(scenes))
    trainer("eval", config)
    counts = sum(np.bincount(labels.ravel(), minlength=4) for _, labels in scenes.values())
    binary = [counts.sum() - counts[1], counts[1]]
    assert class_pixels(tmp_path) == (binary if "classes" in LAYOUTS[layout] else list(counts[:3]))


@pytest.mark.cpu_build
def test_check_finds_every_fault_and_training_stops_at_one(tmp_path):
    config, _, scenes = make_job(tmp_path)
    counts = sum(np.bincount(labels.ravel(), minlength=4) for _, labels in scenes.values())
    shares = re.findall(r"([\d.]+)% +[\d.]+%", trainer("check", config, ranks=2).out)
    assert list(map(float, shares)) == pytest.approx(100 * counts / counts.sum(), abs=0.006)

    masks = tmp_path / "set/masks"
    save(masks / "n1.png", np.zeros((21, 33), np.uint8))
    save(masks / "n2.png", np.full((64, 64), 7, np.uint8))
    Image.fromarray(np.zeros(SIZES[4], np.uint8)).save(masks / "n4.png", "JPEG")
    save(masks / "n3.png", COLOURS[scenes["n3"][1]])
    assert re.search(r"masks/n[1-4]\.png: ", trainer(config, status=2).err)
    (masks / "n0.png").rename(masks / "other.png")
    assert re.search(
        r"images/n0\.png: it has no mask \S*masks/n0\.\*", trainer(config, status=2).err
    )
    out = trainer("check", config, "data.val=null", ranks=2, status=2).out
    for said in [
        "n0.png: it has no mask",
        "n1.png: it is 33 by 21",
        "n2.png: this mask has the value 7",
        "n3.png: this mask has the colour #",
        "n4.png: JPEG changes",
        "5 unreadable files",
        "1 masks have no image",
    ]:
        assert said in out


@pytest.mark.cpu_build
def test_mistakes_of_a_first_try_are_named(tmp_path):
    config, _, _ = make_job(tmp_path, 2, encode=lambda x: stored(x, [0, 255, 0, 0]))
    assert "set model.num_classes to 1" in trainer("check", config).out
    assert (
        "model.num_classes: it is not set"
        in trainer(config, "model.num_classes=null", status=2).err
    )
    as_classes = ["data.format=image_folder", f"data.train={tmp_path}/set", f"output={tmp_path}/x"]
    assert "looks like segmentation data" in trainer(*as_classes, status=2).err
    (tmp_path / "set/masks").rename(tmp_path / "set/Task1_Training_GroundTruth")
    assert "looks like segmentation data" in trainer(*as_classes, status=2).err
    for name in ("n0", "n1"):
        save(tmp_path / f"faces/mask/{name}.png", scene(0, (40, 40))[0])
        save(tmp_path / f"faces/no_mask/{name}.png", scene(1, (40, 40))[0])
    assert (
        "2 classes"
        in trainer("check", *as_classes, f"data.train={tmp_path}/faces", "data.image_size=16").out
    )


@pytest.mark.parametrize(("classes", "settings"), [(3, ["train.sharding=full"]), (1, [])])
def test_the_logged_scores_are_those_of_the_predicted_files(tmp_path, classes, settings):
    values = [0, 1, 2, 255] if classes == 3 else [0, 1, 1, 0]
    config, twin, scenes = make_job(tmp_path, classes, encode=lambda x: stored(x, values))
    trainer("predict", config, *settings, ranks=2)
    confusion = torch.zeros(3, 3, dtype=torch.long)
    sums = []
    for name, (pixels, labels) in scenes.items():
        said, truth = predicted(tmp_path, name), stored(labels, values)
        np.add.at(confusion.numpy(), (truth[truth != 255], said[truth != 255]), 1)
        logits = F.interpolate(twin(normalised(pixels, (32, 32))), labels.shape, mode="bilinear")
        assert (
            said == (logits[0].argmax(0) if classes > 1 else logits[0, 0] > 0).numpy()
        ).mean() > 0.98
        sums.append(segment_loss(logits, torch.tensor(truth)[None]).item() * (truth != 255).sum())
        assert Image.open(tmp_path / f"job/overlays/{name}.png").size == labels.shape[::-1]
    for ranks in (1, 3):
        trainer("eval", config, *settings, ranks=ranks)
        line = metrics(tmp_path / "job", "val")[-1]
        assert line["miou"] == pytest.approx(miou(confusion), abs=1e-9)
        assert line["pixel_accuracy"] == pytest.approx(confusion.trace() / confusion.sum())
        assert line["count"] == confusion.sum()
        assert line["loss"] == pytest.approx(sum(sums) / line["count"], rel=1e-3)
    page = (tmp_path / "job/report.html").read_text()
    shown = [float(score) for score in re.findall(r"prediction, mIoU ([\d.]+)", page)]
    assert (shown[0], shown[3], page.count("<figure")) == (max(shown), min(shown), 15)


@pytest.mark.parametrize("resize", ["none", [80, 48]])
def test_overlapping_windows_equal_a_plain_average(tmp_path, resize):
    config, twin, scenes = make_job(tmp_path, resize=resize, image_size=16)
    save(tmp_path / "loose/n2.png", scenes["n2"][0])
    trainer(
        "predict",
        config,
        "segment.window_overlap=0.4",
        f"data.val={tmp_path}/loose",
        "train.sharding=full",
        ranks=2,
    )
    side = 64 if resize == "none" else 48
    image = normalised(scenes["n2"][0], (side, side))
    sums, counts = torch.zeros(1, 3, side, side), torch.zeros(side, side)
    starts = [*range(0, side - 16, 10), side - 16]
    for window in [(..., slice(y, y + 16), slice(x, x + 16)) for y in starts for x in starts]:
        sums[window] += twin(image[window])
        counts[window] += 1
    expected = F.interpolate(sums / counts, 64, mode="bilinear")[0].argmax(0).numpy()
    # Pillow's resizing rounds twice, and ours once.
    assert (predicted(tmp_path, "n2") == expected).mean() > (0.999 if resize == "none" else 0.98)


def crops(folder, config, *settings, ranks=1):
    """What a model is given in training, by step and rank."""
    seen = folder / "seen"
    seen.mkdir(exist_ok=True)
    for old in [*seen.iterdir()]:
        old.unlink()
    output = folder / f"run-{len(list(folder.iterdir()))}"
    model = f"model:={{name: witness, num_classes: 3, folder: {seen}}}"
    run(
        *on_ranks(ranks),
        program("tests/own_parts"),
        config,
        model,
        "data.val=null",
        f"output={output}",
        *settings,
    )
    return [load_file(path) for path in sorted(seen.iterdir())]


@pytest.mark.cpu_build
@pytest.mark.parametrize("rotation", [0, 180])
def test_augmentation_moves_images_and_masks_together(tmp_path, rotation):
    """A pixel's brightest channel is its class, and the logits' gradient shows its label."""
    config, _, scenes = make_job(tmp_path, images=["A/*", "B/*"], mean=0, std=1, resize="none")
    for name, (_, labels) in scenes.items():
        for date, bright in [("A", 250), ("B", 120)]:
            save(tmp_path / f"set/{date}/{name}.png", stored(labels % 3, bright * np.eye(3)))
        save(tmp_path / f"set/masks/{name}.png", labels % 3)
    settings = ["data.scale=[0.5, 2]", "data.horizontal_flip=true", "data.vertical_flip=true"]
    settings += [f"data.rotation={rotation}", "train.epochs=6", "train.batch_size=5"]
    steps = crops(tmp_path, config, *settings)
    inputs, slopes = (torch.cat([step[key] for step in steps]) for key in ("input", "gradient"))
    labels, outside = slopes.argmin(1), (slopes == 0).all(1)
    assert torch.equal(outside, (inputs == 0).all(1)) and 0.05 < outside.float().mean() < 0.6
    torch.testing.assert_close(inputs[:, :3] / 250, inputs[:, 3:] / 120, atol=1e-4, rtol=0)
    is_pure = inputs[:, :3].amax(1) > 0.97
    assert is_pure.float().mean() > 0.3 and torch.equal(
        labels[is_pure], inputs[:, :3].argmax(1)[is_pure]
    )
    assert len({crop.numpy().tobytes() for crop in inputs}) == 30

    others = crops(tmp_path, config, *settings, "data.workers=3", ranks=2)
    assert torch.equal(torch.cat([step["input"] for step in others]), inputs)
    jittered = crops(tmp_path, config, *settings, "data.color_jitter=true", "train.epochs=1")
    assert not torch.allclose(
        jittered[0]["input"][:, :3] / 250, jittered[0]["input"][:, 3:] / 120, atol=1e-4
    )


@pytest.mark.cpu_build
def test_without_augmentation_it_stretches_as_pillow_does(tmp_path):
    config, _, scenes = make_job(tmp_path, shuffle=False, image_size=[24, 40])
    seen = crops(tmp_path, config)[0]
    for row, (pixels, labels) in enumerate(list(scenes.values())[:4]):
        assert (
            seen["input"][row] - normalised(pixels, (24, 40))[0]
        ).abs().max() < 1.01 / 255 / 0.224
        found = torch.where((seen["gradient"][row] == 0).all(0), 3, seen["gradient"][row].argmin(0))
        assert torch.equal(
            found,
            F.interpolate(torch.tensor(labels)[None, None], (24, 40), mode="nearest-exact")[
                0, 0
            ].long(),
        )
    ranged = crops(tmp_path, config, "data={min_max: true, mean: 0, std: 1, image_size: [40, 56]}")
    first = T.to_tensor(scenes["n0"][0])
    torch.testing.assert_close(
        ranged[0]["input"][0], (first - first.min()) / (first.max() - first.min())
    )


@pytest.mark.cpu_build
def test_colour_jitter_leaves_floats_their_range(tmp_path):
    config, _, scenes = make_job(tmp_path, image="images/{}.tif", color_jitter=True, mean=0, std=1)
    for name, (pixels, _) in scenes.items():
        save(tmp_path / f"set/images/{name}.tif", pixels.astype(np.float32) + 1000)
    seen = crops(tmp_path, config)[0]["input"]
    assert seen.min() > 400 and seen.max() < 2100 and seen.mean((1, 2, 3)).std() > 50


@pytest.mark.cpu_build
def test_weights_alone_score_and_predict(tmp_path):
    config, _, _ = make_job(tmp_path, classes=3, **LAYOUTS["colours"])
    names = ["sky", "=1+1", "<b>, c"]
    trainer(config, f"data.classes={json.dumps(names)}", "data.resize=[48, 24]")
    alone = [f"model.weights={tmp_path}/job/model.safetensors", f"output={tmp_path}/alone"]
    trainer("eval", *alone, f"data.val={tmp_path}/set")
    assert (
        metrics(tmp_path / "alone", "val")[0]["miou"] == metrics(tmp_path / "job", "val")[0]["miou"]
    )
    assert "'=1+1" in (tmp_path / "alone/per_class.csv").read_text()
    page = (tmp_path / "alone/report.html").read_text()
    assert names[2] in html.unescape(page) and names[2] not in page
    trainer("predict", *alone, f"data.val={tmp_path}/set/images/n3.png")
    assert Image.open(tmp_path / "alone/predictions/n3.png").size == (90, 17)


@pytest.mark.cpu_build
def test_the_small_recipe_learns_and_a_killed_run_resumes_bit_for_bit(tmp_path):
    job = [SOURCE / "configs/shapes.yaml", "checkpoint.every_steps=20"]
    trainer(*job, f"output={tmp_path}/whole", ranks=2)
    assert metrics(tmp_path / "whole", "val")[-1]["miou"] > 0.8
    process = start(*on_ranks(2), TRAINER, *job, f"output={tmp_path}/killed")
    wait_until(lambda: checkpoints(tmp_path / "killed"))
    for pid in descendants(process.pid):
        os.kill(pid, signal.SIGKILL)
    assert finish(process, None).status != 0
    assert "Resuming" in trainer(*job, f"output={tmp_path}/killed", ranks=2).out
    assert_close(weights(tmp_path / "killed"), weights(tmp_path / "whole"), 0)


@pytest.mark.cpu_build
@pytest.mark.parametrize("recipe", ["isic-vm-unet", "ade20k-upernet"])
def test_the_published_recipes_take_a_step(tmp_path, recipe):
    layout = LAYOUTS[recipe.split("-")[0]]
    make_job(tmp_path, **layout)
    paths = [f"data.{key}={tmp_path}/{layout.get('val', 'set')}" for key in ("train", "val")]
    small = ["model.width=8", "data.image_size=32", "train={batch_size: 4, max_steps: 2}"]
    small += ["model.head_channels=8", "data.resize=[128, 32]"] if "upernet" in recipe else []
    trainer(SOURCE / f"configs/{recipe}.yaml", *paths, *small, f"output={tmp_path}/job", ranks=2)
    assert 0 < metrics(tmp_path / "job", "val")[0]["loss"] < 10
