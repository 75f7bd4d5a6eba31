"""Images and labels as researchers have them, and weights that describe themselves."""

import base64
import csv
import io
import os
import re

import numpy as np
import pytest
import tifffile
import torch
from jobs import checkpoints, metrics, trainer, write_config
from peers import assert_close, weights
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torchvision.transforms import functional as T

pytestmark = pytest.mark.cpu_build
LABELS = {"001": "cat", "b, 2": "dog; big", "c": "café", "d": "cat", "e": "dog; big", "f": "café"}


@pytest.fixture
def job(tmp_path):
    random = np.random.default_rng(0)
    for name, label in LABELS.items():
        (tmp_path / "photos" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).save(
            tmp_path / f"photos/{label}/{name}.png"
        )
    return write_config(
        tmp_path / "job.yaml",
        model={"name": "mlp", "hidden": [8]},
        data={"train": "photos", "image_size": 8},
        train={"batch_size": 6},
        optimizer={"name": "sgd", "lr": 0.1},
    )


def predictions(folder):
    with (folder / "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def test_a_table_however_it_is_saved_trains_as_the_folders_do(job, tmp_path):
    trainer(job)
    rows = [[f"photos/{label}/{name}.png", label] for name, label in LABELS.items()]
    titled = [["file", "label"], *rows]
    for number, contents in enumerate(
        [
            table(rows).encode(),
            table(titled).encode("utf-8-sig"),
            table(titled, delimiter=";", lineterminator="\r").encode(),
            table(titled, delimiter="\t").encode("utf-16"),
            b"\xfe\xff" + table(titled, quoting=csv.QUOTE_ALL).encode("utf-16-be"),
            (
                "sep=;\n"
                + table([*(row + ["", ""] for row in titled), [""] * 4], delimiter=";")
                + "\n"
            ).encode(),
            table(
                [["", "Class", "Image ID", "age"]]
                + [[0, f"{y}\xa0 ", x, ""] for x, y in LABELS.items()]
            ).encode(),
            table([[path.replace("/", "\\"), label] for path, label in titled]).encode()[:-2],
        ]
    ):
        (tmp_path / "labels.csv").write_bytes(contents)
        trainer(job, f"data.train={tmp_path}/labels.csv", f"output={tmp_path}/{number}")
        assert_close(weights(tmp_path / str(number)), weights(tmp_path / "job"))


@pytest.mark.parametrize(
    ("contents", "said"),
    [
        ("file,label\nd,cat\nc,café\n".encode("cp1252"), ":3: this is not Unicode"),
        ("file,label\nd,cat\n".encode("utf-16-le"), ":1: this is not Unicode"),
        (b"PK\3\4\x14\0\6\0", "CSV UTF-8"),
        (b"file,label\n1,cat\n", ':2: there is no image "1"'),
        (b"gone.png,cat\nd,cat\n", ':1: "gone.png" is neither'),
        (b"file,label\nd,cat, big\n", ":2: it has 3 cells"),
        (b'file,label\nd,"cat\ne,dog\n', ":2: a quote is not closed"),
        (b'file,label\nd,"cat\ne,dog"\n', "stray quote"),
        (b"file,label\nd,cat\ne,NA\n", ":3: this image has no label"),
        (b"file,label\nd,cat\ne,\n", ":3: this image has no label"),
        (b"file,label\nd,cat\nd.png,dog\n", 'but "cat" in line 2'),
        (b"file,dx,sex\nd,a,b\n", "data.label_column: set it to one of the columns"),
        (b"file,label,class\nd,a,x\ne,a,y\n", "data.label_column: set it to one of the columns"),
        (b"file,label\nd,cat\ne,dog\nd.png,cat\n", ":4: it repeats line 2"),
        ("file,label\nd,café\ne,cafe\u0301\n".encode(), "data.similar_classes"),
        (b"file,label\nd,7\ne,07\n", "data.similar_classes"),
        (b"file,label,label\nd,a,b\n", "two columns"),
        (b"file,label\n", "names no images"),
    ],
)
def test_a_table_is_refused_and_never_misread(job, tmp_path, contents, said):
    (tmp_path / "labels.csv").write_bytes(contents)
    assert said in trainer(job, f"data.train={tmp_path}/labels.csv", status=2).err


def test_numbers_as_labels_go_in_their_own_order(job, tmp_path):
    (tmp_path / "labels.csv").write_text("file,dx,sex\nc,10,f\nd,2.0,m\ne,2,m\nf,1,m\n")
    out = trainer("check", job, f"data.train={tmp_path}/labels.csv", "data.label_column=dx").out
    assert re.findall(r"^ +(\d+) +0  (\S+)$", out, re.MULTILINE) == [
        ("1", "1"),
        ("2", "2"),
        ("1", "10"),
    ]


def test_bands_of_twelve_bits_in_an_oblong(job, tmp_path):
    random = np.random.default_rng(0)
    for index in range(4):
        (tmp_path / f"bands/{index % 2}").mkdir(parents=True, exist_ok=True)
        values = np.broadcast_to(random.integers(0, 4096, 5, np.uint16), (9, 20, 5))
        tifffile.imwrite(
            tmp_path / f"bands/{index % 2}/{index}.tif",
            values,
            planarconfig="contig",
            photometric="minisblack",
        )
    bands = [job, f"data.train={tmp_path}/bands", "data.image_size=[4,6]"]
    assert re.search(r"data.value_range: .* such as \[0, 4095\]", trainer(*bands, status=2).err)
    scaling = ["data.value_range=[0,4095]", "data.mean=[0.1,0.2,0.3,0.4,0.5]", "data.std=0.25"]
    assert "warning" not in trainer(*bands, *scaling).out

    (tmp_path / "bare.yaml").write_text(f"output: {tmp_path}/job\n")
    one = tmp_path / "bands/1/3.tif"
    trainer("predict", tmp_path / "bare.yaml", f"data.val={one}", "predict.details=true")
    pixel = (torch.tensor(values[0, 0].astype("f")) / 4095 - torch.arange(1, 6) / 10) / 0.25
    w = weights(tmp_path / "job")
    hidden = torch.nn.functional.gelu(
        w["layers.0.weight"] @ pixel.repeat_interleave(24) + w["layers.0.bias"]
    )
    expected = (w["layers.1.weight"] @ hidden + w["layers.1.bias"]).softmax(0)
    (row,) = predictions(tmp_path / "job")
    assert (row["file"], float(row["p_1"])) == (
        str(one),
        pytest.approx(expected[1].item(), abs=1e-5),
    )
    photos = [f"data.val={tmp_path}/photos", "data.value_range=[0,255]"]
    wrong = trainer("predict", tmp_path / "bare.yaml", *photos, status=2)
    assert "the image has 3 bands, and the job takes 5" in wrong.err


def probabilities(job, folder, *settings):
    trainer("predict", job, f"data.val={folder}", "predict.details=true", *settings)
    return [float(row["p_cat"]) for row in predictions(job.with_suffix(""))]


def test_values_that_miss_the_range_are_refused(job, tmp_path):
    trainer(job)
    grey = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint16)
    files = {"8": grey.astype(np.uint8), "12": grey * 16, "16": grey * 257, "f": grey.astype("f")}
    for name, values in files.items():
        tifffile.imwrite(tmp_path / f"{name}.tif", values)

    def refusal(name, *settings):
        return trainer("predict", job, f"data.val={tmp_path}/{name}", *settings, status=2).err

    twelve = "data.value_range=[0,4095]"
    assert "such as [0, 255]" in refusal("f.tif")
    assert "such as [0, 65535]" in refusal("16.tif", twelve)
    assert "the image has 8 bits" in refusal("8.tif", twelve)
    assert probabilities(job, tmp_path / "12.tif", "data.value_range=[0,4080]") == pytest.approx(
        probabilities(job, tmp_path / "8.tif", "data.value_range=[0,255]"), abs=1e-5
    )
    # Of these, the trainer looks at every second one when it starts.
    for index in range(10):
        tifffile.imwrite(tmp_path / f"photos/cat/{index}.tif", files["12" if index == 2 else "8"])
    assert "cat/2.tif: this image has more than 8 bits" in refusal("photos/cat")


def test_ink_on_transparency_needs_a_background(job, tmp_path):
    trainer(job)
    alpha = Image.open(tmp_path / "photos/cat/d.png").convert("L")
    layer = Image.new("RGBA", alpha.size, "navy")
    layer.putalpha(alpha)
    places = alpha.copy()
    places.putpalette(bytes([0, 0, 128] * 256))
    ink = tmp_path / "ink/cat"
    ink.mkdir(parents=True)
    places.save(ink / "palette.png", transparency=bytes(range(256)))
    for extension, options in [
        ("png", {}),
        ("tif", {}),
        ("webp", {"lossless": True, "exact": True}),
    ]:
        layer.save(ink / f"layer.{extension}", **options)
    out = trainer("check", job, f"data.train={ink.parent}", status=2).out
    assert out.count("Set data.background") == 4
    for colour in ("white", "black"):
        Image.alpha_composite(Image.new("RGBA", alpha.size, colour), layer).save(ink / "a.png")
        flat, *found = probabilities(job, ink, f"data.background={colour}")
        assert found == pytest.approx([flat] * 4, abs=1e-4)


def test_an_image_of_the_right_size_is_not_cropped_except_by_old_weights(job, tmp_path):
    trainer(job, "data.image_size=[12,16]")
    path, w = tmp_path / "photos/cat/d.png", weights(tmp_path / "job")

    def expected(image):
        x = T.normalize(T.to_tensor(image), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        hidden = torch.nn.functional.gelu(w["layers.0.weight"] @ x.flatten() + w["layers.0.bias"])
        chance = (w["layers.1.weight"] @ hidden + w["layers.1.bias"]).softmax(0)[1].item()
        return [pytest.approx(chance, abs=2e-3)]

    image, size = Image.open(path), "data.image_size=[12,16]"
    larger = image.resize((32, 24), Image.NEAREST)
    larger.save(tmp_path / "larger.png")
    assert probabilities(job, path, size) == expected(image)
    assert probabilities(job, tmp_path / "larger.png", size) == expected(larger.resize((16, 12)))

    with safe_open(tmp_path / "job/model.safetensors", "pt") as file:
        metadata = file.metadata()
    del metadata["data.crop_pct"]
    save_file(w, tmp_path / "old.safetensors", metadata)
    cropped = expected(image.resize((18, 13)).crop((1, 0, 17, 12)))
    old = f"model.weights={tmp_path}/old.safetensors"
    assert probabilities(job, path, size, old) == cropped
    assert [cropped[0].expected] != expected(image)


def test_classes_that_differ_in_spelling_are_merged_or_kept_apart(job, tmp_path):
    (tmp_path / "photos/Cat").mkdir()
    (tmp_path / "photos/cat/d.png").rename(tmp_path / "photos/Cat/d.png")
    assert '"Cat" and "cat"' in trainer(job, status=2).err
    for choice, counts in [("merge", ["2", "2", "2"]), ("separate", ["1", "2", "1", "2"])]:
        out = trainer("check", job, f"data.similar_classes={choice}").out
        assert re.findall(r"^ +(\d+) +0  ", out, re.MULTILINE) == counts


def test_a_repeated_row_is_skipped_or_kept_as_the_config_says(job, tmp_path):
    (tmp_path / "labels.csv").write_text("file,label\nd,cat\ne,dog\nd,cat\n")
    listed = ["check", job, f"data.train={tmp_path}/labels.csv"]
    assert "2 training" in trainer(*listed, "data.skip_unreadable=1").out
    assert "3 training" in trainer(*listed, "data.keep_repeats=true").out


def test_weights_describe_themselves_and_a_key_that_is_set_wins(job, tmp_path):
    val = f"data.val={tmp_path}/photos"
    trainer(job, val, "data.mean=0.2", "train.epochs=5")
    logged = metrics(tmp_path / "job", "val")[-1]["loss"]
    alone = [f"model.weights={tmp_path}/job/model.safetensors", val, f"output={tmp_path}/other"]
    trainer("eval", *alone)
    out = trainer("eval", *alone, "data.mean=0.6").out
    assert (
        "data.mean is [0.6], as the command line says, but the weights were trained with [0.2]"
        in out
    )
    same, other = (line["loss"] for line in metrics(tmp_path / "other", "val"))
    assert same == pytest.approx(logged)
    assert other != pytest.approx(logged)


def test_a_head_for_other_names_is_replaced_aloud(job, tmp_path):
    trainer(job)
    again = [job, f"model.weights={tmp_path}/job/model.safetensors", "optimizer.lr=0"]
    assert "replaced" not in trainer(*again, f"output={tmp_path}/same").out
    (tmp_path / "photos/cat").rename(tmp_path / "photos/cow")
    assert (
        "made for other classes (café, cat, dog; big)"
        in trainer(*again, f"output={tmp_path}/new").out
    )
    old, same, new = (weights(tmp_path / name) for name in ("job", "same", "new"))
    assert_close(same, old, 0)
    assert [name for name in old if not old[name].equal(new[name])] == [
        "layers.1.bias",
        "layers.1.weight",
    ]


def test_the_backbone_of_a_detector_loads(job, tmp_path):
    vmamba = [job, "model.name=vmamba", "model.width=8", "model.depths=[1,1]", "optimizer.lr=0"]
    trainer(*vmamba, "seed=5")
    backbone = {
        k: v for k, v in weights(tmp_path / "job").items() if not k.startswith("classifier.")
    }
    stored = backbone | {"outnorm0.weight": torch.ones(8)}
    save_file(
        {f"backbone.{k}": v for k, v in stored.items()} | {"neck.weight": torch.ones(1)},
        tmp_path / "start",
    )
    trainer(*vmamba, f"model.weights={tmp_path}/start", f"output={tmp_path}/new")
    found = load_file(tmp_path / "new/model.safetensors")
    assert_close({name: found[name] for name in backbone}, backbone, 0)


def test_images_that_are_not_read_count_as_unreadable(job, tmp_path):
    Image.new("P", (8, 8)).save(tmp_path / "photos/cat/moving.gif")
    (tmp_path / "photos/cat/IM0001").write_bytes(bytes(128) + b"DICM" + bytes(9))
    Image.new("L", (8, 8)).save(tmp_path / "photos/loose.bmp")
    (tmp_path / "photos/cat/d.CR2").write_bytes(b"the raw file of d.png")
    result = trainer("check", job, "data.skip_unreadable=2", status=2)
    assert "without the 3 such files" in result.err
    assert all(name in result.out for name in ("IM0001: ", "moving.gif: ", "loose.bmp: "))
    trainer(job, "data.skip_unreadable=3", "train.log_every=1")
    assert [line["count"] for line in metrics(tmp_path / "job", "train")] == [6]
    (tmp_path / "photos/fox").mkdir()
    (tmp_path / "photos/fox/1.HEIC").write_bytes(b"x")
    assert 'the class "fox" has only images' in trainer(job, status=2).err


def test_a_damaged_image_costs_no_steps_and_its_removal_no_run(job, tmp_path):
    (tmp_path / "photos/cat/z.png").write_bytes(b"")
    settings = [job, "train.batch_size=1", "data.shuffle=false", "checkpoint.every_steps=2"]
    assert "remove it" in trainer(*settings, status=2).err
    (tmp_path / "val/cat").mkdir(parents=True)
    (tmp_path / "photos/cat/z.png").rename(tmp_path / "val/cat/z.png")
    result = trainer(*settings, f"data.val={tmp_path}/val", ranks=2, status=2)
    assert re.search(r"data.train from .*7 samples.* to .*6 samples", result.out)
    assert checkpoints(tmp_path / "job")[-1] == 6
    assert "Done" in trainer(*settings, f"data.val={tmp_path}/photos").out


def test_class_names_that_are_no_utf8(job, tmp_path):
    for old, new in [("cat", b"caf\xe8"), ("café", b"caf\xe9")]:
        os.rename(tmp_path / "photos" / old, bytes(tmp_path) + b"/photos/" + new)
    val = f"data.val={tmp_path}/photos"
    trainer(job, val, "train.epochs=9")
    trainer("eval", job, val)
    *_, trained, scored = metrics(tmp_path / "job", "val")
    assert scored["loss"] == pytest.approx(trained["loss"])


def test_the_report_shows_the_worst_mistakes_and_only_what_applies(job, tmp_path):
    trainer(
        job,
        f"data.val={tmp_path}/photos",
        "optimizer.lr=0",
        "train.log_every=1",
        "data.image_size=[12,16]",
    )
    page = (tmp_path / "job/report.html").read_text()
    shown = re.findall(r'base64,([^"]+)"><figcaption>(.+?\.png): .*? at (\d+)%', page)
    assert len(shown) == round(6 * (1 - metrics(tmp_path / "job", "val")[0]["accuracy"])) > 1
    assert [int(percent) for *_, percent in shown] == sorted(
        (int(p) for *_, p in shown), reverse=True
    )
    for picture, name, _ in shown:
        (path,) = tmp_path.glob(f"photos/*/{name}")
        expected = Image.open(path)
        found = Image.open(io.BytesIO(base64.b64decode(picture, validate=True)))
        assert np.abs(np.array(found, int) - np.array(expected)).max() <= 2
    assert ">best</text>" in page
    assert not re.search("top5|lora|dpo|optimizer.betas|model.width|unset|train lr|GPU", page)


def test_a_table_keeps_its_first_row_and_loses_a_removed_image(job, tmp_path):
    (tmp_path / "labels.csv").write_text("d.png,target\ne.png,other\nf.png,target\n")
    listed = [job, f"data.train={tmp_path}/labels.csv"]
    trainer(*listed)
    (tmp_path / "photos/café/f.png").unlink()
    assert (
        'there is no image "f.png"' in trainer(*listed, "train.epochs=2", "train.log_every=1").out
    )
    assert [line["count"] for line in metrics(tmp_path / "job", "train")] == [2]
