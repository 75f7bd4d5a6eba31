"""From a folder of photographs and published weights to weights that Python loads."""

import argparse
import csv
import html
import os
import re
import shutil
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from jobs import BUILD, SOURCE, metrics, run, trainer, write_config
from peers import assert_close, from_hub, probe, weights
from photos import photo, photo_folder
from PIL import Image
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

CLASSES = {"cat": "chelsea", "=1+1": "coffee", '<script>"a, b"': "astronaut"}
EVALUATION = timm.data.create_transform(224, interpolation="bicubic")


@pytest.fixture
def job(tmp_path):
    photo_folder(tmp_path / "train", CLASSES, 5)
    photo_folder(tmp_path / "val", CLASSES, 2, offset=60)
    return write_config(
        tmp_path / "job.yaml",
        model={"name": "vmamba", "width": 8, "depths": [1, 1, 2, 1]},
        data={"train": "train", "val": "val", "image_size": 32},
        train={"batch_size": 4, "log_every": 1},
        optimizer={"name": "sgd", "lr": 0.01},
    )


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_timms_resnet_predicts_fine_tunes_and_loads_back(job, tmp_path):
    published = Path(from_hub("timm/resnet18.a1_in1k"))
    model = timm.create_model("resnet18").eval()
    model.load_state_dict(weights(published))
    (tmp_path / "flat").mkdir()
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        photo(name).save(tmp_path / f"flat/{name}.jpg")
    images = torch.stack([EVALUATION(Image.open(p)) for p in sorted(tmp_path.glob("flat/*"))])
    save_file({"input": images}, tmp_path / "input.safetensors")
    shutil.copy(published / "model.safetensors", tmp_path)
    assert_close(probe("resnet", tmp_path, tmp_path), {"logits": model(images)}, 1e-4)

    resnet = [job, "model.name=resnet18", "data.image_size=224"]
    start = f"model.weights={published}/model.safetensors"
    trainer("predict", *resnet, start, f"data.val={tmp_path}/flat", ranks=3)
    said = [int(row["class"]) for row in rows(tmp_path / "job/predictions.csv")]
    assert said == model(images).argmax(1).tolist()

    # At this size nothing is resampled, so both sides see the same pixels and agree on near ties.
    for path in tmp_path.glob("val/*/*"):
        Image.open(path).resize((256, 256)).save(path)
    assert "The head is replaced" in trainer(*resnet, start, "train.epochs=2", ranks=2).out
    tuned = timm.create_model("resnet18", num_classes=3).eval()
    tuned.load_state_dict(weights(tmp_path / "job"), strict=True)
    val = torchvision.datasets.ImageFolder(tmp_path / "val", EVALUATION)
    logits, labels = tuned(torch.stack([image for image, _ in val])), torch.tensor(val.targets)
    line = metrics(tmp_path / "job", "val")[-1]
    assert line["accuracy"] == (logits.argmax(1) == labels).double().mean()
    assert line["loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-4
    )


@pytest.mark.cpu_build
def test_resnet50_is_torchvisions(tmp_path):
    model, images = torchvision.models.resnet50().eval(), torch.randn(2, 3, 64, 64)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    save_file({"input": images}, tmp_path / "input.safetensors")
    assert_close(probe("resnet", tmp_path, tmp_path), {"logits": model(images)}, 1e-4)


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.cpu_build
@pytest.mark.parametrize(
    "options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
)
def test_pth_files_as_python_writes_them_and_nothing_runs(tmp_path, options):
    base = torch.randn(6, 8)
    tensors = {
        "view": base[2:5, 1::2].t(),
        "parameter": torch.nn.Parameter(base),
        "half": base.bfloat16(),
        "counter": torch.tensor(3),
        "empty": torch.zeros(0, 2),
    }
    wrapped = {f"module.{name}": tensor for name, tensor in tensors.items()}
    clutter = {"args": argparse.Namespace(lr={1, 2}, big=2**80), "bomb": Bomb(tmp_path / "boom")}
    for contents in (tensors, clutter | {"state_dict": wrapped}, {"model": wrapped} | clutter):
        torch.save(contents, tmp_path / "weights.pth", **options)
        torch.testing.assert_close(probe("weights", tmp_path / "weights.pth", tmp_path), tensors)
    assert not (tmp_path / "boom").exists()
    torch.save(torch.nn.Linear(2, 2), tmp_path / "whole.pth", **options)
    result = run(BUILD / "tests/probe", "weights", tmp_path / "whole.pth", tmp_path / "x", status=2)
    assert "save model.state_dict()" in result.err


def test_the_whole_recipe_on_a_published_checkpoint(job, tmp_path):
    recipe = SOURCE / "configs/vmamba-t-imagenet.yaml"
    small = ["model.width=8", "model.depths=[1,1,2,1]", "data.image_size=32", "train.batch_size=6"]
    paths = [f"data.{name}={tmp_path}/{name}" for name in ("train", "val")]
    paths += [f"model.weights={SOURCE}/tests/reference/vmamba/model_v2.pth", "model.mlp_ratio=2"]
    for config in (recipe, recipe.with_name("fine-tune.yaml")):
        output = tmp_path / config.stem
        trainer(config, *small, *paths, "train.epochs=1", f"output={output}", ranks=2)
        assert weights(output)["classifier.head.weight"].shape == (3, 64)


@pytest.mark.cpu_build
def test_augmented_training_depends_on_neither_ranks_nor_workers(job, tmp_path):
    settings = [job, "data.augment=imagenet", "data.val=null", "data.val_fraction=0.2"]
    trainer(*settings, "data.workers=0", f"output={tmp_path}/alone")
    trainer(*settings, "data.workers=3", ranks=3)
    assert_close(weights(tmp_path / "job"), weights(tmp_path / "alone"), 1e-3)
    assert [line["count"] for line in metrics(tmp_path / "job", "val")] == [3]
    assert sum(line["count"] for line in metrics(tmp_path / "job", "train")) == 12


@pytest.mark.cpu_build
def test_clutter_is_ignored_and_counted(job, tmp_path):
    for name in [
        ".DS_Store",
        "cat/._0.jpg",
        "__MACOSX/cat/0.jpg",
        ".ipynb_checkpoints/0.jpg",
        "cat/notes.txt",
    ]:
        (tmp_path / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "train" / name).write_text("not a picture")
    out = trainer("check", job, ranks=2).out
    for said in [
        "Ignored 5 ",
        "15 training and 6 validation",
        "3 classes",
        "4 steps",
        "0 unreadable",
    ]:
        assert said in out


@pytest.mark.cpu_build
def test_unreadable_images_stop_the_run_or_are_skipped(job, tmp_path):
    cut, empty, huge = (tmp_path / "train/cat" / name for name in ("1.jpg", "2.jpg", "3.jpg"))
    cut.write_bytes(cut.read_bytes()[:3000])
    assert f"{cut}: the image is cut short" in trainer(job, ranks=2, status=2).err
    shutil.rmtree(tmp_path / "job")
    empty.write_bytes(b"")
    Image.new("1", (12000, 12000)).save(huge, "PNG")
    listed = trainer("check", job, ranks=2, status=2).out
    assert all(str(path) in listed for path in (cut, empty, huge))
    assert "more than 2" in trainer(job, "data.skip_unreadable=2", ranks=2, status=2).err
    shutil.rmtree(tmp_path / "job")
    trainer(job, "data.skip_unreadable=3", "data.augment=basic", ranks=2)
    assert sum(line["count"] for line in metrics(tmp_path / "job", "train")) == 12


@pytest.mark.cpu_build
def test_the_class_map_comes_from_training_and_stays_with_the_weights(job, tmp_path):
    trainer(job, "train.epochs=3")
    shutil.rmtree(tmp_path / "val/=1+1")
    trainer("eval", job, "data.train=null", ranks=3)
    counts = {row["class"]: row["count"] for row in rows(tmp_path / "job/per_class.csv")}
    assert counts == {'<script>"a, b"': "2", "'=1+1": "0", "cat": "2"}
    photo_folder(tmp_path / "val", {"dog": "rocket"}, 1)
    assert 'the class "dog" is not among' in trainer("eval", job, status=2).err


def test_predictions_reports_and_event_files(job, tmp_path):
    trainer(job, "train.epochs=2", ranks=2)
    tables = []
    for ranks in (1, 4):
        trainer("predict", job, ranks=ranks)
        tables.append(rows(tmp_path / "job/predictions.csv"))
    assert [row["file"] for row in tables[0]] == sorted(map(str, tmp_path.glob("val/*/*")))
    for alone, spread in zip(*tables, strict=True):
        assert (alone["file"], alone["class"]) == (spread["file"], spread["class"])
        assert float(alone["probability"]) == pytest.approx(float(spread["probability"]), abs=1e-5)
    right = sum(Path(row["file"]).parent.name == row["class"].lstrip("'") for row in tables[0])
    assert metrics(tmp_path / "job", "val")[-1]["accuracy"] == right / 6

    page = (tmp_path / "job/report.html").read_text()
    assert not re.search('<script|https?:|src="(?!data:)', page)
    assert all(
        words in html.unescape(page) for words in [*CLASSES, "Waiting for data", "<polyline"]
    )
    events = EventAccumulator(str(tmp_path / "job")).Reload().Scalars("train/loss")
    lines = metrics(tmp_path / "job", "train")
    assert [(e.step, e.value) for e in events] == [
        (x["step"], pytest.approx(x["loss"])) for x in lines
    ]
