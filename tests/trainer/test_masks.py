"""Masks as they are shipped, and as they go wrong."""

import csv
import re

import numpy as np
import pytest
from jobs import (
    trainer,
)
from PIL import Image
from scenes import COLOURS, LAYOUTS, SIZES, make_job, save, scene, stored

pytestmark = pytest.mark.cpu_build


def class_pixels(folder):
    with (folder / "job/per_class.csv").open() as file:
        return [int(row["pixels"]) for row in csv.DictReader(file)]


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
