"""Masks as they are shipped, and as they go wrong."""

import csv
import re
import shutil

import numpy as np
import pytest
import tifffile
from jobs import metrics, trainer
from PIL import Image
from safetensors.numpy import save_file
from scenes import COLOURS, LAYOUTS, SIZES, make_job, save, scene, stored, with_palette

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
    (masks / "n0.png").unlink()
    assert re.search(
        r"images/n0\.png: it has no mask \S*masks/n0\.\*", trainer(config, status=2).err
    )
    out = trainer("check", config, "data.val=null", ranks=2, status=2).out
    for said in [
        "n0.png: it has no mask",
        "n1.png: it is 33 by 21",
        "n2.png: this mask has the value 7",
        "n3.png: this mask has the colour #",
        "n4.png: lossy compression",
        "5 unreadable files",
    ]:
        assert said in out


def shares(*arguments):
    """Of each class in the training masks, and last of the ignored pixels."""
    return [float(x) for x in re.findall(r"([\d.]+)% +[\d.]+%", trainer("check", *arguments).out)]


def stripes(*pixels, dtype=np.uint8):
    """Four stripes, which have 10%, 20%, 30% and 40% of the mask."""
    return stored(np.arange(4).repeat([1, 2, 3, 4])[:, None].repeat(10, 1), pixels, dtype)


def job_of_masks(folder, classes, masks):
    """A mask is an array, an image, or a function that writes it."""
    config, _, _ = make_job(folder, classes, val=None)
    shutil.rmtree(folder / "set")
    (folder / "set/masks").mkdir(parents=True)
    for index, mask in enumerate(masks):
        save(folder / f"set/images/{index}.png", np.zeros((10, 10, 3), np.uint8))
        path = folder / f"set/masks/{index}.png"
        mask(path) if callable(mask) else save(path, mask)
    return config


def greys(places, levels):
    return with_palette(stripes(*places), np.repeat(levels, 3))


def geotiff(pixels, missing, dtype=np.uint8):
    tags = [(42113, "s", 0, str(missing))]
    return lambda path: tifffile.imwrite(path, stripes(*pixels, dtype=dtype), extratags=tags)


def layer(level, *alphas):
    return stripes(*[(level, level, level, alpha) for alpha in alphas])


BINARY = stripes(0, 255, 0, 0)
CLEAR, WHITE, RED, GREEN = (0, 0, 0, 0), (255,) * 4, (255, 0, 0, 255), (0, 255, 0, 255)
# The classes, the masks, and the shares that they have.
ONE_READING = {
    "0 and 255 for two classes": (2, [BINARY], [80, 20, 0]),
    "those beside 1 bit": (2, [BINARY, BINARY > 0], [80, 20, 0]),
    "1 bit beside 8 in a binary task": (1, [BINARY, BINARY > 0], [80, 20, 0]),
    "a grey palette without objects": (
        3,
        [greys([0, 1, 1, 1], [255, 0]), greys([0, 1, 2, 2], [2, 1, 0])],
        [80, 10, 5, 5],
    ),
    "white in alpha, and an empty layer": (
        1,
        [layer(255, 0, 255, 0, 255), layer(255, 0, 0, 0, 0)],
        [70, 30, 0],
    ),
    "black in alpha": (2, [layer(0, 0, 255, 0, 0)], [80, 20, 0]),
    "white over transparent black": (1, [stripes(CLEAR, WHITE, CLEAR, CLEAR)], [80, 20, 0]),
    "missing data": (2, [geotiff([0, 1, -9999, 0], -9999, np.int16)], [50, 20, 30]),
    "missing data as NaN": (2, [geotiff([0, 1, np.nan, 0], "nan", np.float32)], [50, 20, 30]),
}


@pytest.mark.parametrize("kind", ONE_READING)
def test_the_whole_set_decides_what_a_value_means(tmp_path, kind):
    classes, masks, expected = ONE_READING[kind]
    assert shares(job_of_masks(tmp_path, classes, masks)) == expected


# The classes, the masks, the key that is asked for, and the shares under each setting.
TWO_READINGS = {
    "255 for the last class": (
        3,
        [stripes(0, 1, 255, 0)],
        "data.mask_values",
        {"mask_values=[0,1,255]": [50, 20, 30, 0], "ignore_values=[255]": [50, 20, 0, 30]},
    ),
    "no objects": (3, [greys([0, 1, 1, 1], [255, 0])], "data.mask_values", {}),
    "1 and 255": (
        1,
        [stripes(0, 1, 0, 0), stripes(0, 0, 255, 0)],
        "data.ignore_values",
        {"ignore_values=[255]": [75, 10, 15], "mask_threshold=1": [75, 25, 0]},
    ),
    "1 bit among classes": (
        3,
        [stripes(0, 1, 2, 0), BINARY > 0],
        "data.mask_source",
        {"mask_source=values": [65, 20, 15, 0], "mask_source=colors": [65, 10, 15, 10]},
    ),
    "a palette for each file": (
        3,
        [with_palette(BINARY // 255, [0, 0, 0, *colour[:3]]) for colour in (RED, GREEN)],
        "data.mask_source",
        {'mask_values=["#000000","#ff0000","#00ff00"]': [80, 10, 10, 0]},
    ),
    "alpha against values": (
        1,
        [stripes((255, 255, 255, 0), WHITE, (0, 0, 0, 255), CLEAR)],
        "data.mask_source",
        {"mask_source=values": [70, 30, 0], "mask_source=alpha": [50, 50, 0]},
    ),
    "a class as missing data": (
        2,
        [geotiff([0, 1, 1, 0], 0)],
        "data.ignore_values",
        {"ignore_values=[]": [50, 50, 0], "ignore_values=[0]": [0, 50, 50]},
    ),
}


@pytest.mark.parametrize("kind", TWO_READINGS)
def test_a_value_with_two_readings_needs_a_key(tmp_path, kind):
    classes, masks, key, readings = TWO_READINGS[kind]
    config = job_of_masks(tmp_path, classes, masks)
    assert f"{key}: {tmp_path}/set/masks/" in trainer(config, status=2).err
    for setting, expected in readings.items():
        assert shares(config, f"data.{setting}") == expected


@pytest.mark.parametrize("options", [{"format": "WEBP"}, {"format": "TIFF", "compression": "jpeg"}])
def test_a_lossy_mask_stops_the_run_before_its_first_step(tmp_path, options):
    good = stripes(0, 1, 2, 0)
    masks = [good, good, lambda path: Image.fromarray(good).save(path, **options)]
    settings = ["train.batch_size=1", "data.shuffle=false"]
    result = trainer(job_of_masks(tmp_path, 3, masks), *settings, status=2)
    assert "2.png: lossy compression" in result.err
    assert not (tmp_path / "job/metrics.jsonl").exists()


@pytest.mark.parametrize(("other", "expected"), [(255, [80, 20]), (1, [80, 0])])
def test_the_weights_keep_what_255_means(tmp_path, other, expected):
    trainer(job_of_masks(tmp_path, 2, [stripes(0, other, 0, 0), BINARY]))
    for kind in ("images", "masks"):
        (tmp_path / f"set/{kind}/0.png").unlink()
    trainer("eval", tmp_path / "job.yaml", f"data.val={tmp_path}/set")
    assert class_pixels(tmp_path) == expected


def test_the_mask_of_a_turned_image_needs_a_key(tmp_path):
    config, _, scenes = make_job(tmp_path)

    def loss(*settings):
        trainer("eval", config, *settings)
        return metrics(tmp_path / "job", "val")[-1]["loss"]

    plain = loss()
    exif = Image.Exif()
    for orientation, (name, (pixels, _)) in zip([3, 6], scenes.items(), strict=False):
        exif[0x0112] = orientation
        turned = np.rot90(pixels, 2 if orientation == 3 else 1)
        Image.fromarray(turned).save(tmp_path / f"set/images/{name}.png", exif=exif)
    assert "data.mask_orientation" in trainer("eval", config, status=2).err
    assert loss("data.mask_orientation=upright") == plain
    for name, turns in [("n0", 2), ("n1", 1)]:
        path = tmp_path / f"set/masks/{name}.png"
        save(path, np.rot90(np.array(Image.open(path)), turns))
    assert loss("data.mask_orientation=stored") == plain


def test_masks_and_names_that_would_be_lost_or_counted_twice(tmp_path):
    config, _, _ = make_job(tmp_path, masks="../set/masks/*", val=None)
    (tmp_path / "val/images").mkdir(parents=True)
    (tmp_path / "set/images/n0.png").rename(tmp_path / "val/images/n0.png")
    assert "n0.png: this mask has no image" in trainer(config, status=2).err
    assert "4 training" in trainer("check", config, "data.skip_unreadable=1").out
    assert "4 training and 1 val" in trainer("check", config, f"data.val={tmp_path}/val").out
    (tmp_path / "set/list.txt").write_text("n1\nn2\nn1.png\n")
    listed = [config, f"data.train={tmp_path}/set/list.txt"]
    assert "list.txt:3: it repeats line 1" in trainer(*listed, status=2).err


def test_labels_of_16_bits_in_safetensors(tmp_path):
    labels = stripes(0, 1, 2, 255, dtype=np.uint16)[None]
    save_file({"input": np.zeros((1, 3, 10, 10), np.float32), "labels": labels}, tmp_path / "all")
    tensors = f"data:={{format: tensors, train: {tmp_path}/all}}"
    assert shares(make_job(tmp_path)[0], tensors) == [10, 20, 30, 40]


def test_mistakes_of_a_first_try_are_named(tmp_path):
    config, _, _ = make_job(tmp_path, 2, encode=lambda x: stored(x, [0, 255, 0, 0]))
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
