"""Scores, predictions and recipes of segmentation, against NumPy and PyTorch."""

import html
import json
import os
import re
import signal

import numpy as np
import pytest
import torch
from jobs import (
    SOURCE,
    TRAINER,
    checkpoints,
    finish,
    metrics,
    on_ranks,
    start,
    trainer,
    wait_until,
)
from peers import assert_close, weights
from PIL import Image
from scenes import LAYOUTS, make_job, normalised, save, stored
from segmenters import miou, segment_loss
from soak import descendants
from torch.nn import functional as F


def predicted(folder, name):
    return np.array(Image.open(folder / f"job/predictions/{name}.png"))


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
        assert "different lines" not in trainer("eval", config, *settings, ranks=ranks).err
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
    reordered = [f"data.val={tmp_path}/set", f"data.classes={json.dumps(names[::-1])}"]
    assert '"sky" as class 0' in trainer("predict", *alone, *reordered, status=2).err


@pytest.mark.cpu_build
def test_predict_does_not_read_its_own_output(tmp_path):
    config, _, scenes = make_job(tmp_path)
    images = tmp_path / "set/images"
    for _ in range(2):
        trainer("predict", config, f"data.val={images}", f"output={images}/../images/out")
    assert {path.stem for path in images.glob("out/predictions/**/*")} == set(scenes)


@pytest.mark.cpu_build
def test_weights_for_two_dates_predict_alone(tmp_path):
    config, _, scenes = make_job(tmp_path, image="A/{}.png", images=["A/*", "B/*"])
    for name, (pixels, _) in scenes.items():
        save(tmp_path / f"set/B/{name}.png", 255 - pixels)
    trainer(config, "model.weights=null")
    trainer("predict", config, "model.weights=null")
    alone = [f"model.weights={tmp_path}/job/model.safetensors", f"output={tmp_path}/alone/job"]
    trainer("predict", *alone, f"data.val={tmp_path}/set")
    for name in scenes:
        assert np.array_equal(predicted(tmp_path / "alone", name), predicted(tmp_path, name))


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
