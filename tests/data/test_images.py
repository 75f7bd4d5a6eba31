"""Decoding and augmentation against Pillow, torchvision and timm."""

import random
import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from jobs import BUILD, run
from peers import probe
from photos import photo
from PIL import Image, ImageOps, PngImagePlugin
from timm.data import auto_augment, mixup, random_erasing
from torchvision import transforms as T
from torchvision.transforms import functional as F

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
NORMALISE = T.Compose([T.ToTensor(), T.Normalize(MEAN, STD)])
TIMM = {"img_mean": (124, 116, 104), "interpolation": Image.BICUBIC}


def pixels(image):
    return torch.from_numpy(np.array(image))


def grey_levels(found, expected):
    """The mean difference of two normalised images."""
    return ((found - expected).abs() * STD.view(3, 1, 1) * 255).mean()


def run_length_bmp():
    """Two rows of five pixels, each with a run and with pixels as they are."""
    palette = bytes(range(40, 56))
    rows = bytes([2, 1, 0, 3, 2, 3, 0, 0, 0, 0, 0, 4, 3, 2, 1, 0, 1, 3, 0, 1])
    header = struct.pack("<IiiHHIIiiII", 40, 5, 2, 1, 8, 1, len(rows), 0, 0, 4, 0)
    return b"BM" + struct.pack("<III", 70 + len(rows), 0, 70) + header + palette + rows


def test_every_kind_of_file_gives_pillows_picture(tmp_path):
    folder = tmp_path / "images"
    folder.mkdir()
    rgb = photo("astronaut").crop((20, 0, 500, 331))
    translucent = rgb.copy()
    translucent.putalpha(rgb.convert("L"))
    rgb.save(folder / "plain.JPG")
    rgb.save(folder / "progressive.jpg", progressive=True, subsampling=0)
    rgb.save(folder / "really-a-png.JPEG", "PNG")
    rgb.resize((37, 90)).save(folder / "small.png")
    rgb.resize((2000, 1500)).save(folder / "large.jpg")
    rgb.save(folder / "lossy.webp")
    translucent.save(folder / "alpha.png")
    translucent.save(folder / "alpha.webp", lossless=True, exact=True)
    rgb.convert("P").save(folder / "palette.png", transparency=3)
    for mode, extension in [("L", "jpg"), ("L", "png"), ("LA", "png"), ("1", "png")]:
        rgb.convert(mode).save(folder / f"{mode}.{extension}")
    Image.merge("CMYK", (*rgb.split(), rgb.convert("L"))).save(folder / "cmyk.jpg")
    for orientation, extension in [(n, "jpg") for n in range(1, 9)] + [(6, "png"), (7, "webp")]:
        exif = Image.Exif()
        exif[0x0112] = orientation
        rgb.save(folder / f"turned-{orientation}.{extension}", exif=exif)
    for mode in ("1", "L", "P", "RGB", "RGBA"):
        rgb.crop((0, 0, 301, 299)).convert(mode).save(folder / f"{mode}.bmp")
        rgb.convert(mode).save(
            folder / f"{mode}.tif", compression="group4" if mode == "1" else "tiff_lzw"
        )
    rgb.convert("YCbCr").save(folder / "jpeg.tif", compression="jpeg")
    rgb.convert("CMYK").save(folder / "cmyk.tiff", compression="packbits")
    rgb.save(folder / "turned.tif", tiffinfo={0x0112: 6})
    (folder / "runs.bmp").write_bytes(run_length_bmp())
    deep = np.array(rgb.convert("L")).astype(np.uint16) * 257
    Image.fromarray(deep).save(folder / "sixteen.png")

    found = probe("images", folder, tmp_path)
    evaluation = T.Compose([T.Resize(256, Image.BICUBIC), T.CenterCrop(224), NORMALISE])
    for path in folder.iterdir():
        # Pillow clips 16 bits where it should scale them.
        image = rgb.convert("L") if path.stem == "sixteen" else Image.open(path)
        image = ImageOps.exif_transpose(image).convert("RGB")
        assert (
            found[f"whole/{path.name}"].permute(1, 2, 0) * 255 - pixels(image)
        ).abs().max() <= 1.001, path.name
        assert grey_levels(found[f"eval/{path.name}"], evaluation(image)) < 1, path.name


def test_tiffs_of_any_depth_layout_and_bands(tmp_path):
    folder = tmp_path / "images"
    folder.mkdir()
    generator = np.random.default_rng(0)
    layouts = {
        "strips": {"rowsperstrip": 7, "compression": "zlib", "byteorder": ">"},
        "tiles": {"tile": (16, 32), "bigtiff": True},
        "planes": {"planarconfig": "separate", "tile": (16, 16), "compression": "lzma"},
        "pages": {"planarconfig": None},
    }
    expected = {}
    for dtype, white in [
        ("u1", 255),
        ("u2", 65535),
        ("i2", 32767),
        ("u4", 2**32 - 1),
        ("f2", 1),
        ("f4", 1),
        ("f8", 1),
    ]:
        for (layout, options), bands in zip(layouts.items(), (3, 13, 4, 2), strict=True):
            values = (generator.random((bands, 40, 70)) * white).astype(dtype)
            stored = values if "planarconfig" in options else values.transpose(1, 2, 0)
            name = f"{dtype}-{layout}.tif"
            tifffile.imwrite(
                folder / name,
                stored,
                photometric="minisblack",
                **{"planarconfig": "contig"} | options,
            )
            expected[name] = torch.from_numpy(values / np.float64(white)).float()
    found = probe("images", folder, tmp_path)
    for name, values in expected.items():
        torch.testing.assert_close(found[f"whole/{name}"], values, msg=name)
        scaled = F.center_crop(F.resize(values, [36, 64], Image.BICUBIC), [28, 56])
        # Only whole numbers are clipped, and 8-bit RGB is rounded too.
        error = (found[f"oblong/{name}"] - scaled).abs()
        assert error.max() < 1e-5 if name.startswith("f") else error.mean() < 4e-3, name


def save_with_late_chunk(image, path, name, contents):
    """The chunk follows the pixels."""
    image.save(path)
    plain, body = path.read_bytes(), name + contents
    chunk = struct.pack(">I", len(contents)) + body + struct.pack(">I", zlib.crc32(body))
    path.write_bytes(plain[:-12] + chunk + plain[-12:])


def test_an_orientation_is_found_wherever_pillow_finds_it(tmp_path):
    folder = tmp_path / "images"
    folder.mkdir()
    rgb = photo("chelsea").resize((24, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    raw, xmp = exif.tobytes(), b'<rdf:Description tiff:Orientation="6"/>'
    save_with_late_chunk(rgb, folder / "late.png", b"eXIf", raw[6:])
    late_xmp = b"XML:com.adobe.xmp\0\0\0\0\0<tiff:Orientation>6</tiff:Orientation>"
    save_with_late_chunk(rgb, folder / "late-xmp.png", b"iTXt", late_xmp)
    texts = PngImagePlugin.PngInfo()
    texts.add_text("Raw profile type exif", f"\nexif\n{len(raw):8}\n{raw.hex()}\n", zip=True)
    texts.add(b"vpAg", bytes(9))
    rgb.save(folder / "imagemagick.png", pnginfo=texts)
    rgb.save(folder / "xmp.jpg", xmp=xmp)
    rgb.save(folder / "xmp.webp", xmp=xmp, lossless=True)
    found = probe("images", folder, tmp_path)
    for path in folder.iterdir():
        expected = pixels(ImageOps.exif_transpose(Image.open(path)))
        assert expected.shape == (24, 16, 3)
        assert (found[f"whole/{path.name}"].permute(1, 2, 0) * 255 - expected).abs().max() < 1.001


def test_a_geotiffs_missing_data_is_zero_and_its_overviews_are_no_bands(tmp_path):
    folder = tmp_path / "images"
    folder.mkdir()
    values = np.random.default_rng(0).random((2, 20, 30))
    expected = {}
    for dtype, white, missing in [("f4", 1, -9999), ("i2", 32767, -32768), ("u2", 65535, 65535)]:
        bands = (values * (white - 0.5)).astype(dtype)
        bands[0, 3:6] = missing
        tags = [(42113, "s", 0, str(missing)), (33550, "d", 3, (1, 1, 0)), (34737, "s", 0, "WGS")]
        with tifffile.TiffWriter(folder / f"{dtype}.tif") as file:
            for band in bands:
                file.write(band, extratags=tags)
                file.write(band[::2, ::2])
        expected[dtype] = torch.from_numpy(np.where(bands == missing, 0, bands / white)).float()
    found = probe("images", folder, tmp_path)
    for dtype, bands in expected.items():
        torch.testing.assert_close(found[f"whole/{dtype}.tif"], bands, msg=dtype)


GREY = np.zeros((8, 8), np.uint8)
FRAMES = {"save_all": True, "append_images": [Image.new("RGB", (8, 8), "red")]}
SCALED = '<GDALMetadata><Item name="SCALE" sample="0" role="scale">0.01</Item></GDALMetadata>'
NOT_UNDERSTOOD = {
    "several pages": lambda path: Image.new("RGB", (8, 8)).save(path, "TIFF", **FRAMES),
    "not grey bands of one size": lambda path: Image.new("L", (8, 9)).save(path, "TIFF", **FRAMES),
    "is animated": lambda path: Image.new("RGB", (8, 8)).save(path, **FRAMES),
    "the chunk pCAL": lambda path: save_with_late_chunk(Image.fromarray(GREY), path, b"pCAL", b"x"),
    "tag 50717": lambda path: tifffile.imwrite(path, GREY, extratags=[(50717, "I", 1, 99)]),
    "tag 65000": lambda path: tifffile.imwrite(path, GREY, extratags=[(65000, "s", 0, "x")]),
    "a scale": lambda path: tifffile.imwrite(path, GREY, extratags=[(42112, "s", 0, SCALED)]),
}


@pytest.mark.parametrize("said", NOT_UNDERSTOOD)
def test_what_could_change_the_picture_is_refused_by_name(tmp_path, said):
    (tmp_path / "images").mkdir()
    NOT_UNDERSTOOD[said](tmp_path / "images/a.png")
    result = run(BUILD / "tests/probe", "images", tmp_path / "images", tmp_path / "x", status=2)
    assert said in result.err


@pytest.mark.parametrize("extension", ["tif", "bmp"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, extension):
    path = tmp_path / f"images/cut.{extension}"
    path.parent.mkdir()
    photo("chelsea").save(path)
    path.write_bytes(path.read_bytes()[:-2000])
    result = run(BUILD / "tests/probe", "images", path.parent, tmp_path / "out", status=2)
    assert f"{path}: the image is cut short" in result.err


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("augmentations")
    photo("chelsea").save(folder / "cat.jpg")
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return Image.open(folder / "cat.jpg"), probe("augmentations", folder / "cat.jpg", folder)


def assert_same_distribution(found, expected):
    """Kolmogorov-Smirnov on each column, at a level of about 1 in 10,000."""
    for ours, theirs in zip(found.double().T, expected.double().T, strict=True):
        points = torch.cat([ours, theirs])
        below = [
            torch.searchsorted(x.sort()[0], points, right=True) / len(x) for x in (ours, theirs)
        ]
        assert (below[0] - below[1]).abs().max() < 0.05


@pytest.mark.parametrize("magnitude", [-9, 4, 10])
def test_each_operation_is_timms(drawn, magnitude, monkeypatch):
    image, found = drawn
    monkeypatch.setattr(auto_augment, "_randomly_negate", lambda v: -v if magnitude < 0 else v)
    for index, name in enumerate(auto_augment._RAND_INCREASING_TRANSFORMS):
        expected = pixels(auto_augment.AugmentOp(name, 1, abs(magnitude), TIMM)(image))
        assert (found[f"op/{index}/{magnitude}"].int() - expected).abs().max() <= 1, name


def test_rand_augment_draws_as_timms(drawn):
    small = drawn[1]["small"]
    policy = auto_augment.rand_augment_transform("rand-m9-mstd0.5-inc1", dict(TIMM))
    expected = torch.stack([pixels(policy(Image.fromarray(small.numpy()))) for _ in range(4000)])

    def summary(images):
        images = images.flatten(1).double()
        return torch.stack(
            [images.mean(1), images.std(1), (images - small.flatten()).abs().mean(1)], 1
        )

    assert_same_distribution(summary(drawn[1]["rand_augment"]).round(), summary(expected).round())


def test_crops_and_flips_are_torchvisions(drawn):
    image, found = drawn
    boxes = [T.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(4000)]
    assert_same_distribution(found["crops"], torch.tensor(boxes)[:, [1, 0, 3, 2]])
    flips = 0
    for view, (x, y, w, h) in zip(found["basic"], found["crops"].tolist(), strict=False):
        expected = NORMALISE(F.resized_crop(image, y, x, h, w, [64, 64], Image.BICUBIC))
        straight, flipped = grey_levels(view, expected), grey_levels(view, expected.flip(2))
        assert min(straight, flipped) < 1
        flips += flipped < straight
    assert 4 <= flips <= 16


def test_the_path_for_deep_images_crops_and_flips_alike(drawn):
    assert grey_levels(drawn[1]["basic_in_floats"], drawn[1]["basic"]) < 0.5


def test_vertical_flips_and_rotations_are_torchvisions(drawn):
    found = drawn[1]
    plain = found["plain"]
    flips = [view.equal(plain.flip(1)) for view in found["flipped"] if not view.equal(plain)]
    assert 4 <= sum(flips) == len(flips) <= 16
    for view, angle in zip(found["rotated"], found["angles"].tolist(), strict=True):
        torch.testing.assert_close(
            view, F.rotate(plain, angle, Image.BILINEAR, fill=None), atol=1e-3, rtol=0
        )


def test_erasing_is_timms(drawn):
    erase = random_erasing.RandomErasing(0.25, mode="const", device="cpu")
    gaps = (erase(torch.ones(1, 224, 224))[0] == 0 for _ in range(4000))
    expected = torch.tensor([[gap.any(0).sum(), gap.any(1).sum()] for gap in gaps])
    assert_same_distribution(drawn[1]["erasures"][:, 2:], expected)


def test_mixup_and_cutmix_are_timms(drawn):
    found = drawn[1]["mixes"]
    torch.testing.assert_close(found[:, 0], found[:, 1])  # The label's weight is the image's.
    mix = mixup.Mixup(0.8, 1.0, label_smoothing=0, num_classes=2)
    expected = []
    for _ in range(4000):
        pair, labels = mix(torch.arange(2.0).view(2, 1, 1, 1).repeat(1, 1, 32, 32), torch.arange(2))
        expected.append([labels[1, 1], pair[1].mean(), pair[1].std()])
    assert_same_distribution(found.round(decimals=3), torch.tensor(expected).round(decimals=3))
