"""Real ranks that die, stall and disagree. Each job has to end soon, and say why."""

import re
import time
from pathlib import Path

import pytest
from jobs import BUILD, finish, program, run, start_ranks, watch_ranks

SCENARIOS = program("tests/scenarios")


def watch(name, culprit=1, timeout=60, stopped=False, **env):
    env["LOCKSTEP_TIMEOUT_S"] = timeout
    return watch_ranks(3, SCENARIOS, name, culprit, env=env, stopped=culprit if stopped else None)


@pytest.mark.parametrize("env", [{}, {"CATCH": 1}])
@pytest.mark.parametrize(
    ("name", "culprit", "said"),
    [
        ("throw", 1, "[rank 1] the disk is on fire"),
        ("throw", 0, "[rank 0] the disk is on fire"),
        ("loader", 2, "the disk is on fire"),
        ("bad_shape", 1, "[rank 1] mat1 and mat2"),
        ("exit", 1, "[rank 1] called exit(3)"),
        ("kill", 2, "rank 2 has died"),
        ("kill", 0, "rank 0 has died"),
        ("return", 1, "A rank left while others went on"),
    ],
)
def test_a_death_ends_every_rank(name, culprit, said, env):
    text, statuses, seconds = watch(name, culprit, **env)
    assert text.count(said) == 1, text
    assert "frame #" not in text
    assert 0 not in statuses
    assert seconds < 10


@pytest.mark.parametrize(
    ("name", "culprit"), [("stop", 2), ("stop", 0), ("stuck", 1), ("stop_while_slow", 1)]
)
def test_a_stall_names_the_missing_rank(name, culprit):
    text, statuses, seconds = watch(name, culprit, timeout=1, stopped=name != "stuck")
    (missing,) = [line for line in text.splitlines() if "missing" in line]
    assert re.findall(r"rank (\d+)", missing) == [str(culprit)]
    assert re.search(r"waiting in #\d+ .* at scenarios.cpp:\d+", text), text
    assert 0 not in statuses
    assert seconds < (2 if name == "stop_while_slow" else 0) + 1 + 10


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("extra_barrier", ["rank 1: barrier at", 'rank 0, rank 2: the bucket of "weight"']),
        ("same_size", ["rank 1: broadcast(from 0) of 8", "rank 2: all_reduce(sum) of 8"]),
        ("loss_meets_count", ["of a real number at", "of an integer at"]),
    ],
)
def test_different_collectives_fail_at_once_with_both_calls(name, calls):
    text, statuses, seconds = watch(name)
    assert [text.count(call) for call in calls] == [1, 1], text
    assert statuses == [1, 1, 1]
    assert seconds < 10


def test_a_slow_section_outlasts_the_timeout_and_says_what_it_does():
    text, statuses, _ = watch("slow", 0, timeout=1)
    assert statuses == [0, 0, 0]
    line = r"\[rank 0\] still in a slow section after \d s: sorting the shelves at scenarios.cpp"
    assert len(re.findall(line, text)) >= 2, text


def test_a_host_takes_over_the_log_and_the_exit():
    results = [finish(rank) for rank in start_ranks(2, SCENARIOS, "host", 1)]
    assert [result.err for result in results] == ["", ""]
    assert "log: rank  host" in results[0].out
    assert "log: [rank 1] the disk is on fire" in results[1].out
    assert all(result.out.endswith("still here, and asked to exit with 1\n") for result in results)


def test_drift_in_the_very_last_step_fails_the_job():
    text, statuses, _ = watch("last_drift")
    assert text.count('parameter "bias" on rank 1 differs') == 1, text
    assert statuses == [1, 1, 1]


@pytest.mark.parametrize("name", ["exit_0", "global_group"])
def test_a_group_that_outlives_main_ends_well(name):
    text, statuses, _ = watch(name)
    assert (statuses, text.count("\n")) == ([0, 0, 0], 4), text


def test_a_nan_in_the_very_last_step_fails_the_job():
    text, statuses, _ = watch("last_nan")
    assert text.count("the gradient of rank 1 is NaN") == 1, text
    assert statuses == [1, 1, 1]
    assert "the gradient of rank 0 is NaN" in run(SCENARIOS, "last_nan", 0, status=1).err


def test_a_rank_that_is_always_last_is_named():
    text, statuses, _ = watch("straggle", 2)
    assert statuses == [0, 0, 0]
    assert re.findall(r"rank (\d) is nearly always last", text) == ["2"]


def test_a_rank_that_never_starts_is_named():
    ranks = start_ranks(3, SCENARIOS, "none", 0, env={"LOCKSTEP_TIMEOUT_S": 1})
    ranks[1].kill()
    assert "missing: rank 1\n" in finish(ranks[0], status=None).err
    assert finish(ranks[2], status=None).status != 0


@pytest.mark.parametrize(
    ("name", "said"), [("throw", "on fire"), ("kill", "rank 1"), ("stop", "missing: rank 1\n")]
)
def test_under_mpirun_nothing_is_left(name, said):
    before = set(Path("/dev/shm").glob("lockstep-*"))
    result = run("mpirun", "-np", 3, SCENARIOS, name, 1, env={"LOCKSTEP_TIMEOUT_S": 2}, status=None)
    assert result.status != 0
    assert said in result.err
    # Another test's job may have one for an instant.
    left = set(Path("/dev/shm").glob("lockstep-*")) - before
    time.sleep(1)
    assert not [path for path in left if path.exists()]


@pytest.mark.cpu_build
def test_a_program_that_started_mpi_itself():
    assert run("mpirun", "-np", 3, BUILD / "tests/own_mpi").out == "3 ranks, gradient 1\n" * 3
