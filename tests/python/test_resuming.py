"""Runs that stop and go on, in a loop of one's own and under transformers' Trainer."""

import json

import pytest
import torch
from safetensors.torch import load_file
from scripts import SCRIPTS, launch, python

pytestmark = pytest.mark.cpu_build


def assert_same_weights(folder, other, tolerance):
    found, expected = (load_file(each / "model.safetensors") for each in (folder, other))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_a_checkpoint_resumes_on_other_ranks_with_another_sharding(tmp_path):
    script, whole, parts = SCRIPTS / "resumable.py", tmp_path / "whole", tmp_path / "parts"
    uninterrupted = launch(2, script, whole, "none", 7).out
    launch(2, script, parts, "full", 2)
    launch(2, script, tmp_path / "same", "full", 4)
    assert launch(2, script, tmp_path / "same", "full", 7).out == uninterrupted.replace(
        "m 0", "m 4"
    )
    assert launch(3, script, parts, "optimizer", 7).out.startswith("from 2\n")
    assert_same_weights(parts, whole, 1e-9)


def test_the_trainer_of_transformers_equals_one_process(tmp_path):
    def norms(folder):
        state = json.loads((folder / "checkpoint-4/trainer_state.json").read_text())
        return [each["grad_norm"] for each in state["log_history"]]

    script, alone, env = SCRIPTS / "under_trainer.py", tmp_path / "1", {"GLOO_SOCKET_IFNAME": "lo"}
    python(script, alone, "none")
    for name, *arguments in (
        ("a", "none"),
        ("b", "full"),
        ("c", "full", tmp_path / "b/checkpoint-2"),
    ):
        launch(2, script, tmp_path / name, *arguments, env=env)
        assert_same_weights(tmp_path / name, alone, 1e-5)
        assert norms(tmp_path / name) == pytest.approx(norms(alone), rel=1e-4)
