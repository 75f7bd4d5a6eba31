import difflib
import re
import signal

import pytest
from jobs import LOCKSTEP_RUN, SOURCE, finish, metrics, on_ranks, program, run, start, wait_until


def numbers(example, *arguments, ranks=2):
    out = run(*on_ranks(ranks), program(f"examples/{example}"), *arguments).out
    return [float(number) for number in re.findall(r"\d+\.?\d*", out)]


def test_the_readme_shows_the_real_diff():
    before, after = (
        (SOURCE / f"examples/{name}.cpp").read_text().splitlines() for name in ("before", "after")
    )
    shown = (SOURCE / "README.md").read_text().split("```diff\n")[1].split("```")[0].splitlines()

    def changes(lines):
        return [
            (line[0], line[1:].strip()) for line in lines if line[1:].strip() and line[0] in "+-"
        ]

    assert changes(shown) == changes(list(difflib.unified_diff(before, after))[2:])


def test_the_port_learns_the_same_on_any_ranks():
    (alone,) = numbers("after", ranks=1)
    assert min(alone, *numbers("before", ranks=1)) > 0.95
    assert numbers("after", ranks=3) == pytest.approx([alone] * 3, abs=1e-3)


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
