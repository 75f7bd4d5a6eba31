"""Small sets of images with masks, in the layouts that data sets are shipped in."""

import numpy as np
import tifffile
import torch
from jobs import (
    write_config,
)
from peer_vm_unet import VmUnet
from PIL import Image
from safetensors.torch import save_file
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


def normalised(pixels, size=None):
    image = Image.fromarray(pixels)
    tensor = T.to_tensor(image.resize(size[::-1], Image.BILINEAR) if size else image)
    return T.normalize(tensor, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])[None]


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
