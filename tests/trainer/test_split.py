"""The validation part of `data.val_fraction` never holds a sample that was trained on."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from jobs import SOURCE, metrics, trainer, write_config
from peers import mlp_job
from PIL import Image
from safetensors.torch import save_file
from scenes import make_job

pytestmark = pytest.mark.cpu_build


def add_photos(root, numbers):
    for number in numbers:
        folder = root / "ab"[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")


@pytest.fixture
def job(tmp_path):
    add_photos(tmp_path / "photos", range(24))
    model = {"name": "mlp", "hidden": [4]}
    return write_config(
        tmp_path / "job.yaml", model=model, data={"train": "photos", "image_size": 4}
    )


def held_out(job, *settings):
    """The names of the files that `predict` reads."""
    trainer("predict", job, *settings)
    with (job.with_suffix("") / "predictions.csv").open() as table:
        return {Path(row["file"]).name for row in csv.DictReader(table)}


def test_the_split_stays_through_other_seeds_and_added_files(job, tmp_path):
    trainer(job, "seed=1", "data.val_fraction=0.25")
    first = held_out(job, "seed=1", "data.val_fraction=0.25")
    assert len(first) == 6
    assert held_out(job) == held_out(job, "seed=2", "data.val_fraction=0.5") == first

    add_photos(tmp_path / "photos", range(24, 60))
    next(tmp_path.glob(f"photos/*/{first.pop()}")).unlink()
    assert "1 of the 6 samples that the run held out" in trainer(job, "train.epochs=2").out
    assert metrics(tmp_path / "job", "val")[-1]["count"] == 5
    assert held_out(job, f"model.weights={tmp_path}/job/best/model.safetensors") == first


def test_a_run_from_earlier_weights_goes_on_with_their_split(job, tmp_path):
    trainer(job, "seed=1", "data.val_fraction=0.25", f"output={tmp_path}/first")
    start = f"model.weights={tmp_path}/first/model.safetensors"
    trainer(job, "seed=2", "data.val_fraction=0.25", start)
    assert held_out(job) == held_out(job, start)


def test_no_split_is_made_of_data_that_was_trained_on_whole(job, tmp_path):
    trainer(job, "data.val_fraction=0.25", f"data.val={tmp_path}/photos")
    for command in ("train", "eval"):
        refused = trainer(command, job, "data.val=null", status=2)
        assert "data.val_fraction: the run has held nothing out" in refused.err


def test_copies_of_a_file_land_on_one_side(job, tmp_path):
    for path in list(tmp_path.glob("photos/*/*")):
        shutil.copy(path, path.with_name(f"copy-{path.name}"))
    trainer(job, "data.val_fraction=0.5")
    names = held_out(job)
    assert len(names) == 24
    assert len({name.removeprefix("copy-") for name in names}) == 12


@pytest.mark.parametrize("task", ["segment", "sft"])
def test_eval_scores_the_runs_own_part_without_its_seed(tmp_path, task):
    inputs = SOURCE / "tests/compat/0.1/inputs"
    if task == "segment":
        config, _, _ = make_job(tmp_path, val=None)
    else:
        model = {"name": "causal_lm", "weights": inputs / "llama"}
        data = {"format": "jsonl", "train": inputs / "sft.jsonl"}
        config = write_config(tmp_path / "job.yaml", task=task, model=model, data=data)
    trainer(config, "seed=1", "data.val_fraction=0.4")
    trainer("eval", config)
    trained, scored = metrics(tmp_path / "job", "val")
    assert (scored["count"], scored["loss"]) == (trained["count"], pytest.approx(trained["loss"]))


def test_samples_in_both_of_the_users_sets_are_counted(job, tmp_path):
    add_photos(tmp_path / "others", range(21, 28))
    (tmp_path / "others/b/21.png").rename(tmp_path / "others/b/renamed.png")
    out = trainer(job, f"data.val={tmp_path}/others").out
    assert "3 of the 7 validation samples are in the training data too" in out

    (tmp_path / "arrays").mkdir()
    config, _, data = mlp_job(tmp_path / "arrays")
    val = {name: rows[5:10].clone() for name, rows in data.items()}
    val["input"][0, 0, 0] += 1
    save_file(val, tmp_path / "val")
    assert "4 of the 5 validation" in trainer("check", config, f"data.val={tmp_path}/val").out
