"""Checkpoints as Lightning, mmseg, torch.compile and hand-written loops leave them."""

import pytest
import torch
from jobs import BUILD, metrics, run, trainer
from peers import Mlp, mlp_job
from safetensors.torch import load_file, save_file

torch.manual_seed(0)
MODEL, OTHER = Mlp().state_dict(), Mlp().state_dict()
OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(2)}}}


def under(prefix, tensors=MODEL):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def averaged():
    model = Mlp()
    model.load_state_dict(MODEL)
    return torch.optim.swa_utils.AveragedModel(model).state_dict()


def match(folder, contents, status=0, **env):
    torch.save(contents, folder / "weights.pth")
    command = [BUILD / "tests/probe", "matched", folder / "weights.pth", folder / "out"]
    return run(*command, env=env, status=status).err


@pytest.mark.parametrize(
    ("contents", "options", "left_out"),
    [
        ({"state_dict": under("model."), "epoch": 3}, {}, None),
        ({"state_dict": under("model._orig_mod.") | {"loss.weight": torch.ones(4)}}, {}, "loss.*"),
        (under("ema.", OTHER) | under("model."), {}, "ema.*"),
        ({"state_dict": under("backbone.") | under("decode_head.x", OTHER)}, {}, "decode_head.*"),
        ({name.replace(".0.", ".0._orig_mod."): each for name, each in MODEL.items()}, {}, None),
        (averaged(), {}, "n_averaged"),
        ({"best": torch.tensor(0.9), "G": MODEL, "optimizer": OPTIMIZER}, {}, "best, optimizer"),
        (MODEL | {"sparse": torch.eye(2).to_sparse()}, {}, "sparse"),
        ({"nets": {"a.b": MODEL, "c": OTHER}}, {"KEY": "nets.a.b"}, "c"),
        (
            under("module.student.", OTHER) | under("module.teacher."),
            {"PREFIX": "teacher"},
            "student.*",
        ),
    ],
)
def test_the_model_is_found_and_the_rest_is_named(tmp_path, contents, options, left_out):
    said = match(tmp_path, contents, **options)
    torch.testing.assert_close(load_file(tmp_path / "out"), dict(MODEL), rtol=0, atol=0)
    assert said.endswith(f"which are left out: {left_out}.\n") if left_out else said == ""


@pytest.mark.parametrize(
    ("contents", "options", "said"),
    [
        (
            {"G": MODEL, "D": OTHER, "step": 1},
            {},
            'several state dicts. Its keys are: "D", "G", "step"',
        ),
        ({"G": MODEL, "D": OTHER}, {"KEY": "g"}, 'no key "g". The keys there are: "D", "G"'),
        (under("student.") | under("teacher.", OTHER), {}, "several prefixes: student., teacher."),
        (under("student."), {"PREFIX": "teacher."}, "The names are: student.*"),
    ],
)
def test_a_refusal_lists_what_is_there(tmp_path, contents, options, said):
    assert said in match(tmp_path, contents, status=2, **options)


def test_the_trainer_takes_a_key_and_a_prefix(tmp_path, monkeypatch):
    job, model, _ = mlp_job(tmp_path)
    monkeypatch.chdir(tmp_path)
    both = under("teacher.", model.state_dict()) | under("student.", OTHER)
    torch.save({"nets": both, "other": OTHER}, tmp_path / "both.pth")
    save_file(under("model.", model.state_dict()), tmp_path / "lightning.safetensors")
    chosen = ["model.weights=both.pth", "model.weights_key=nets", "model.weights_prefix=teacher"]
    assert trainer("eval", job, *chosen, ranks=2).err.count("left out: other, student.*") == 1
    trainer("eval", job, "model.weights=lightning.safetensors")
    trainer("eval", job)
    losses = [line["loss"] for line in metrics(tmp_path / "job", "val")]
    assert losses == pytest.approx([losses[-1]] * 3)
