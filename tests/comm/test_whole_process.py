"""Real ranks that fork, and what joining a job does to their processes."""

import re
import signal

import pytest
from jobs import BUILD, LOCKSTEP_RUN, run, watch_ranks

pytestmark = pytest.mark.cpu_build

PROGRAM = BUILD / "tests/whole_process"
JOBS = {
    "alone": lambda name: [PROGRAM, name],
    "shm": lambda name: [LOCKSTEP_RUN, "-n", 2, PROGRAM, name],
    "mpi": lambda name: ["mpirun", "-np", 2, PROGRAM, name, "mpi"],
}


def fork(job, name, stop=0):
    """Rank 0 forks between two backwards, and all ranks must go on as if it had not."""
    result = run(*JOBS[job](name), env={"LOCKSTEP_TIMEOUT_S": 30})
    assert result.out.count(f"gradient 2, stop {stop}\n") == (1 if job == "alone" else 2), result
    assert "[rank" not in result.err
    return result


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("exit_0", "status 0"),
        ("exit_3", "status 3"),
        ("report", "status 1"),
        ("throw", f"signal {signal.SIGABRT:d}"),
        ("destroy", "status 0"),
    ],
)
def test_a_child_ends_without_the_job(job, name, ending):
    assert f"child: {ending}\n" in fork(job, name).out


def test_a_child_can_fork_again():
    assert fork("shm", "grandchild").out.count("child: status 0\n") == 2


def test_a_child_cannot_write_to_the_gradients_in_shared_memory():
    assert "child: status 0\n" in fork("shm", "write").out


def test_sigterm_ends_a_child_and_only_asks_its_parent_to_stop():
    assert f"child: signal {signal.SIGTERM:d}\n" in fork("shm", "terminated", stop=1).out


@pytest.mark.parametrize("job", ["shm", "mpi"])
def test_a_collective_in_a_child_is_refused_by_name(job):
    out = fork(job, "collectives").out
    refused = re.findall(r"refused: (.*) was called in a forked child", out)
    names = ["all_reduce(sum)", "barrier at whole_process.cpp", "barrier at", "the wait for"]
    names += ["together", "init_process_group", "the bucket of"]
    assert len(refused) == len(names), out
    assert all(map(str.startswith, refused, names)), out
    assert "the work ran" not in out
    assert "child: status 0\n" in out


def test_a_child_does_not_hide_the_death_of_its_parent():
    text, statuses, seconds = watch_ranks(2, PROGRAM, "orphan", env={"LOCKSTEP_TIMEOUT_S": 60})
    assert "rank 1 has died" in text
    assert statuses == [1, -signal.SIGKILL]
    assert seconds < 10


def test_the_child_of_a_lone_rank_can_make_a_job_of_its_own():
    assert run(PROGRAM, "own_job").out == "sum 2\nchild: status 0\n"


def test_a_child_neither_waits_for_a_save_nor_keeps_its_folder_locked(tmp_path):
    assert run(PROGRAM, "saving", cwd=tmp_path).out == "child: status 0\nresumed from 1\n"


def changes(*command):
    return set(run(*command, env={"OMP_NUM_THREADS": 1}).out.split()) - {"changed:"}


@pytest.mark.parametrize("name", ["leave_alone", "leave_alone_later"])
def test_a_host_keeps_its_own_settings(name):
    assert changes(PROGRAM, "configure") == {"terminate", "malloc", "threads"}
    assert changes(PROGRAM, name) == set()


def test_a_host_keeps_the_binding_of_a_bare_mpirun():
    if "affinity" not in changes("mpirun", "-np", 1, PROGRAM, "configure"):
        pytest.skip("mpirun does not pin a rank to one core here")
    assert changes("mpirun", "-np", 1, PROGRAM, "leave_alone") == set()
