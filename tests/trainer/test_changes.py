"""What a resume keeps, what it notices, and what it refuses."""

import json
import shutil

import pytest
from jobs import SOURCE, metrics, trainer, write_config
from language import write_lines
from peers import assert_close, mlp_job, weights
from PIL import Image
from safetensors.torch import load_file, save_file
from scenes import make_job

pytestmark = pytest.mark.cpu_build
INPUTS = SOURCE / "tests/compat/0.1/inputs"


def summary(output):
    return json.loads((output / "run.json").read_text())


def changed_keys(output):
    return [change["key"] for change in summary(output)["changes"]]


def test_unset_keys_keep_the_values_that_the_run_began_with(tmp_path):
    config, _, _ = mlp_job(tmp_path, data={"shuffle": True})
    first = ["seed=5", "train.clip_norm=0.05", "optimizer.lr_scales={layers.0: 3}"]
    trainer(config, *first, f"output={tmp_path}/whole")
    trainer(config, *first, "train.max_steps=2")
    assert "seed 5, train.clip_norm 0.05" in trainer(config).out
    assert_close(weights(tmp_path / "job"), weights(tmp_path / "whole"), 0)
    assert changed_keys(tmp_path / "job") == ["train.max_steps"]

    trainer(config, "train.epochs=3", "train.clip_norm=null")
    assert "grad_norm" not in metrics(tmp_path / "job", "train")[-1]
    assert "seed: it is 6, but the run" in trainer(config, "seed=6", status=2).err


def test_a_run_from_before_the_defaults_changed_keeps_its_own_and_its_split(tmp_path):
    folder = shutil.copytree(SOURCE / "tests/reference/run-with-settings", tmp_path / "run")
    shutil.copytree(INPUTS / "llama", folder / "llama")
    rows = (INPUTS / "sft.jsonl").read_text()
    (folder / "sft.jsonl").write_text(rows + '{"input_ids": [1, 2], "labels": [1, 2]}\n')
    for command in ("train", "eval"):
        refused = trainer(command, "job.yaml", cwd=folder, status=2)
        assert "did not record its split, and data.train has changed" in refused.err

    (folder / "sft.jsonl").write_text(rows)
    trainer("eval", "job.yaml", cwd=folder)
    stored, scored = metrics(folder / "output", "val")
    assert (scored["count"], scored["loss"]) == (stored["count"], pytest.approx(stored["loss"]))
    trainer("job.yaml", cwd=folder)
    found = load_file(folder / "output/adapter_model.safetensors")
    assert_close(found, load_file(folder / "uninterrupted.safetensors"), 1e-6)
    assert changed_keys(folder / "output") == ["train.max_steps"]


def test_an_edited_reward_is_told_and_starts_a_new_search_for_the_best(tmp_path):
    reward = "def score(completions, **_):\n    return [{} for _ in completions]\n"
    (tmp_path / "rewards.py").write_text(reward.format(100))
    write_lines(tmp_path / "rows.jsonl", [{"prompt_ids": [1, token]} for token in range(3, 7)])
    config = write_config(
        tmp_path / "job.yaml",
        task="grpo",
        model={"name": "causal_lm", "weights": INPUTS / "llama"},
        data={"format": "jsonl", "train": "rows.jsonl", "val": "rows.jsonl"},
        train={"batch_size": 2, "val_every_steps": 1, "patience": 3},
        grpo={"rewards": ["rewards.py:score"], "num_generations": 2, "max_new_tokens": 2},
    )
    output = tmp_path / "job"
    trainer(config, "train.max_steps=2")
    best = (output / "best/model.safetensors").read_bytes()

    rising = "import itertools\ncalls = itertools.count()\n" + reward.format("next(calls) / 1000")
    (tmp_path / "rewards.py").write_text(rising)
    trainer(config, "train.max_steps=7", ranks=2)
    assert changed_keys(output) == ["grpo.rewards", "train.max_steps"]
    assert (summary(output)["step"], summary(output)["best_step"]) == (7, 7)
    assert (output / "earlier-1/best/model.safetensors").read_bytes() == best


def test_the_best_stays_unless_a_change_bears_on_its_score(tmp_path):
    config, _, _ = make_job(tmp_path)
    output = tmp_path / "job"
    trainer(config, "train.max_steps=1", "train.monitor=loss")
    shutil.copytree(tmp_path / "set", tmp_path / "moved")
    (tmp_path / "set/notes.txt").write_text("No sample.")
    trainer(config, "train.max_steps=2", "optimizer.lr=1e-4", f"data.val={tmp_path}/moved")
    assert changed_keys(output) == ["data.val", "optimizer.lr", "train.max_steps"]
    assert not (output / "earlier-1").exists()

    trainer(config, "train.max_steps=3", "segment.dice_weight=100")
    assert (output / "earlier-1/best/model.safetensors").exists()
    assert summary(output)["best_step"] >= 2


def test_one_edited_image_among_many_is_told(tmp_path):
    for index in range(200):
        (tmp_path / f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (index, 0, 0)).save(
            tmp_path / f"photos/{index % 2}/{index:03}.bmp"
        )
    config = write_config(
        tmp_path / "job.yaml", model={"name": "mlp"}, data={"train": "photos", "image_size": 4}
    )
    trainer(config, "train.max_steps=1")
    Image.new("RGB", (4, 4), (0, 9, 0)).save(tmp_path / "photos/0/002.bmp")
    trainer(config, "train.max_steps=2")
    assert changed_keys(tmp_path / "job") == ["data.train", "train.max_steps"]


def test_another_reference_is_refused(tmp_path):
    base = shutil.copytree(INPUTS / "qwen2", tmp_path / "base")
    config = write_config(
        tmp_path / "job.yaml",
        task="dpo",
        model={"name": "causal_lm", "weights": "base"},
        data={"format": "jsonl", "train": INPUTS / "dpo.jsonl"},
    )
    trainer(config, "train.max_steps=1", "train.sharding=full", ranks=2)
    tensors = load_file(base / "model.safetensors")
    save_file(tensors, base / "model.safetensors", {"saved": "again"})
    trainer(config, "train.max_steps=2")
    tensors["model.norm.weight"][0] += 1
    save_file(tensors, base / "model.safetensors")
    assert "another reference model" in trainer(config, "train.max_steps=3", status=2).err


def test_batch_norm_over_micro_batches_is_refused_only_for_a_new_run(tmp_path):
    config = write_config(
        tmp_path / "job.yaml",
        model={"name": "resnet18"},
        data={"train": INPUTS / "photos", "image_size": 8},
        train={"batch_size": 4, "max_steps": 1},
        optimizer={"name": "sgd"},
    )
    assert "Raise this to 4" in trainer(config, "train.micro_batch_size=2", status=2).err
    trainer(config)
    trainer(config, "train.micro_batch_size=2", "train.max_steps=2")
    assert summary(tmp_path / "job")["settings"]["model.sync_batch_norm"] == "true"
