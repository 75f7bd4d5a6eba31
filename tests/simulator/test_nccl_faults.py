"""NCCL is made to hang, fail and dawdle. Each job has to end soon, and say where."""

import pytest
from jobs import BUILD, SIMULATE, watch_ranks

TIMEOUT = 2
# After four in the start-up check and the weights' broadcast, this is the second step's bucket.
IN_A_STEP = 8


def watch(*faults, scenario="none", timeout=TIMEOUT, ranks=2):
    options = [f"--nccl={fault}" for fault in faults]
    command = [SIMULATE, "--no-launch", f"--gpus={ranks}", *options, BUILD / "tests/scenarios"]
    return watch_ranks(ranks, *command, scenario, 1, env={"LOCKSTEP_TIMEOUT_S": timeout})


@pytest.mark.parametrize(
    ("faults", "said"),
    [
        ([f"hang:{IN_A_STEP}:1"], ['timed out after 2 s in the bucket of "weight"']),
        ([f"hang:{IN_A_STEP}:1", "hang:abort"], ['in the bucket of "weight"', "abort hangs"]),
        ([f"hang:{IN_A_STEP}:1", "fail:abort"], ['in the bucket of "weight"', "abort failed"]),
        (["hang:13:0"], ["timed out after 2 s in the check for NaN gradients"]),  # the very last
        (["hang:shutdown"], ["timed out after 2 s in the shutdown of the nccl backend"]),
        (["hang:shutdown:1"], ["timed out after 2 s", "rank 1: waiting in #"]),
        (["fail:shutdown:1"], ["the shutdown of the nccl backend failed"]),
    ],
)
def test_the_job_ends_and_says_where(faults, said):
    text, statuses, seconds = watch(*faults)
    assert all(words in text for words in said), text
    assert "has died" not in text
    assert statuses == [1, 1]
    assert seconds < TIMEOUT + 10


def test_an_abort_that_hangs_after_an_exception():
    text, statuses, seconds = watch("hang:abort", scenario="throw", timeout=60)
    assert "the disk is on fire" in text
    assert text.count("abort hangs") == 2
    assert statuses == [1, 1]
    assert seconds < 10


def test_an_error_in_a_collective_does_not_wait_for_the_timeout():
    text, statuses, seconds = watch(f"fail:{IN_A_STEP}:1", timeout=60)
    assert '[rank 1] the bucket of "weight": all_reduce(sum)' in text
    assert statuses == [1, 1]
    assert seconds < 10


def test_a_driver_that_answers_no_query_silences_no_rank():
    text, statuses, seconds = watch(f"freeze:{IN_A_STEP}")
    assert "timed out after 2 s" in text
    assert "a device has stalled" in text
    assert statuses == [1, 1]
    assert seconds < TIMEOUT + 10


@pytest.mark.parametrize(
    ("number", "name"),
    [(1, "all_reduce"), (2, "reduce_scatter"), (3, "all_gather"), (4, "broadcast")],
)
def test_the_start_up_check_finds_parts_in_the_wrong_order(number, name):
    text, statuses, _ = watch(f"scramble:{number}:1", timeout=60)
    assert f"gave a wrong result for {name} in the start-up check" in text
    assert statuses == [1, 1]


def test_connecting_is_timed_too():
    text, statuses, seconds = watch("hang:init:1")
    assert "timed out after 10 s in connecting the GPUs with NCCL" in text
    assert statuses == [1, 1]
    assert seconds < 10 + 10


@pytest.mark.parametrize("rank", [0, 2])
def test_a_slow_shutdown_is_no_death(rank):
    text, statuses, seconds = watch(f"6s:shutdown:{rank}", scenario="rest", timeout=60, ranks=3)
    assert (statuses, text.count("\n")) == ([0, 0, 0], 4), text
    assert seconds > 6
