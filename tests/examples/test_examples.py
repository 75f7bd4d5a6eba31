import difflib
import re
import signal
from itertools import pairwise

import pytest
import torch
from jobs import LOCKSTEP_RUN, SOURCE, finish, metrics, on_ranks, program, run, start, wait_until


def numbers(example, *arguments, ranks=2):
    out = run(*on_ranks(ranks), program(f"examples/{example}"), *arguments).out
    return [float(number) for number in re.findall(r"\d+\.?\d*", out)]


def changes(lines):
    return [(line[0], line[1:].strip()) for line in lines if line[1:].strip() and line[0] in "+-"]


@pytest.mark.parametrize(
    ("page", "programs"),
    [
        ("README.md", ["before", "after"]),
        ("docs/porting.md", ["porting/before", "porting/after", "porting/shares"]),
    ],
)
def test_the_docs_show_the_real_diffs(page, programs):
    texts = [(SOURCE / f"examples/{name}.cpp").read_text().splitlines() for name in programs]
    real = [line for pair in pairwise(texts) for line in list(difflib.unified_diff(*pair))[2:]]
    diffs = re.findall(r"```diff\n(.*?)```", (SOURCE / page).read_text(), re.DOTALL)
    shown = "".join(diff for diff in diffs if "import lockstep" not in diff)
    assert changes(shown.splitlines()) == changes(real)


def test_the_readmes_port_learns_what_the_original_does():
    (original,) = numbers("before", ranks=1)
    assert original > 0.9
    assert numbers("after", ranks=2) == pytest.approx([original] * 2, abs=4e-4)


@pytest.mark.parametrize("port", ["porting_after", "porting_shares"])
def test_the_guides_ports_print_and_save_what_the_original_does(port, tmp_path):
    original = numbers("porting_before", tmp_path / "before.pt", ranks=1)
    assert original[-1] > 0.8
    assert numbers(port, tmp_path / "after.pt", ranks=3) == pytest.approx(original, abs=1e-4)
    before, after = (torch.jit.load(tmp_path / f"{side}.pt", "cpu") for side in ("before", "after"))
    torch.testing.assert_close(after.state_dict(), before.state_dict(), rtol=0, atol=1e-4)


def test_the_gan_finds_the_centre():
    assert numbers("gan")[0] < 0.5


def test_self_play_solves_nim():
    assert numbers("self_play", ranks=3) == [9, 9]


def test_grpo_raises_the_reward():
    rewards = numbers("grpo")[1::2]
    assert rewards[0] < 0.3
    assert rewards[-1] > 0.8


def test_the_resumable_loop_ends_the_same_after_a_stop(tmp_path):
    job = start(LOCKSTEP_RUN, "-n", 2, program("examples/resumable"), tmp_path / "stopped")
    wait_until(lambda: any((tmp_path / "stopped").glob("step-*")))
    job.send_signal(signal.SIGINT)
    finish(job, status=75)
    for name in ("stopped", "whole"):
        assert numbers("resumable", tmp_path / name)[0] > 0.95
    stopped, whole = (
        tmp_path / name / "step-00001800/rank-1.xxh3" for name in ("stopped", "whole")
    )
    assert stopped.read_text() == whole.read_text()


def test_an_own_model_joins_the_trainer(tmp_path):
    numbers("own_model", "model.name=small_cnn", "optimizer.lr=0.02", f"output={tmp_path}")
    assert metrics(tmp_path, "val")[-1]["accuracy"] > 0.7
