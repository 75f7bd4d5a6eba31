"""What lockstep-run does with processes and signals. Shell scripts stand in for the ranks."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from jobs import LOCKSTEP_RUN, finish, run, start, wait_until
from soak import descendants

# It leaves the rank's session, and is orphaned at once.
DAEMON = "(setsid sh -c '{trap} echo $$; exec sleep 100' &)"


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "gone"


def start_script(script):
    """Returns the job, and the first line that each of its two ranks has printed."""
    job = start(LOCKSTEP_RUN, "-n", 2, "sh", "-c", script)
    return job, [job.stdout.readline().strip() for _ in range(2)]


def test_it_restarts_a_failed_job_but_not_a_bad_one(tmp_path):
    count = f"echo >> {tmp_path}/tries; "
    flaky = count + f"test $(wc -l < {tmp_path}/tries) -ge 3"
    run(LOCKSTEP_RUN, "-n", 1, "--restarts", 1, "sh", "-c", flaky, status=1)
    run(LOCKSTEP_RUN, "-n", 1, "--restarts", 5, "sh", "-c", flaky)
    run(LOCKSTEP_RUN, "-n", 1, "--restarts", 5, "sh", "-c", count + "exit 2", status=2)
    assert (tmp_path / "tries").read_text() == "\n" * 4
    assert "no program" in run(LOCKSTEP_RUN, "no-such-program", status=2).err
    assert "takes a number" in run(LOCKSTEP_RUN, "-n", "two", "true", status=2).err


def test_it_starts_a_rank_for_each_gpu():
    assert run(LOCKSTEP_RUN, "echo", "x", env={"CUDA_VISIBLE_DEVICES": "3,1,0"}).out == "x\n" * 3


def test_root_needs_no_permission(monkeypatch):
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"):
        monkeypatch.delenv(name, raising=False)
    result = run(LOCKSTEP_RUN, "-n", 2, "echo", "x")
    assert (result.out, result.err) == ("x\nx\n", "")


def test_only_rank_0_reads_the_input():
    script = '[ $RANK = 1 ] || sleep 0.2; echo "$RANK:$(cat)"'
    command = [LOCKSTEP_RUN, "-n", "2", "sh", "-c", script]
    out = subprocess.run(command, input="typed", text=True, capture_output=True, check=True).stdout
    assert sorted(out.split()) == ["0:typed", "1:"]


def test_a_rank_that_a_signal_ends_is_named_and_the_others_may_finish():
    script = "[ $RANK = 0 ] || kill -KILL $$; sleep 1; echo saved; exit 1"
    result = run(LOCKSTEP_RUN, "-n", 2, "sh", "-c", script, status=128 + signal.SIGKILL)
    assert result.out == "saved\n"
    assert result.err.startswith("lockstep-run: rank 1 was ended by signal 9 (")


def test_a_rank_that_hangs_after_a_failure_is_killed():
    job, ranks = start_script("echo $$; [ $RANK = 0 ] || exit 3; exec sleep 100")
    finish(job, status=3, timeout=60)
    assert {state_of(pid) for pid in ranks} == {"gone"}


def test_a_rank_may_take_long_to_save_after_another_has_stopped():
    script = "[ $RANK = 0 ] || exit 75; sleep 8; echo saved; exit 75"
    result = run(LOCKSTEP_RUN, "-n", 2, "sh", "-c", script, status=75)
    assert (result.out, result.err) == ("saved\n", "")


def test_a_failure_is_not_hidden_by_a_rank_that_stopped_first():
    run(LOCKSTEP_RUN, "-n", 2, "sh", "-c", "[ $RANK = 0 ] || exit 75; sleep 0.3; exit 1", status=1)


def test_a_program_saves_although_the_request_kills_its_wrapper():
    program = 'trap "sleep 0.5; echo saved; exit 75" USR1; echo ready; sleep 100 & wait'
    job, _ = start_script(f"sh -c '{program}'; echo unreachable")
    job.terminate()
    assert finish(job, status=75).out == "saved\n" * 2


def test_what_the_ranks_leave_ends_with_the_job(tmp_path):
    script = DAEMON.format(trap="") + f"; until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    job, daemons = start_script(script)
    (tmp_path / "go").touch()
    assert job.wait(60) == 0
    assert {state_of(pid) for pid in daemons} == {"gone"}


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_second_ctrl_c_or_a_killed_launcher(how):
    job, daemons = start_script(DAEMON.format(trap='trap "" TERM;') + "; trap '' USR1; sleep 100")
    family = {*descendants(job.pid), *daemons}

    def has_ended():
        job.send_signal(how)
        return job.poll() is not None

    wait_until(has_ended, 30)
    assert job.returncode != 0
    wait_until(lambda: {state_of(pid) for pid in family} <= {"gone", "Z"}, 30)


def test_ctrl_z_suspends_the_ranks_too():
    job, ranks = start_script("echo $$; exec sleep 100")
    try:
        for number, state in [(signal.SIGTSTP, "T"), (signal.SIGCONT, "S")]:
            os.kill(job.pid, number)
            wait_until(lambda state=state: {state_of(p) for p in [job.pid, *ranks]} == {state}, 30)
    finally:
        job.kill()
