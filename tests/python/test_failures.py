"""Errors, hangs and Ctrl-C in a Python script."""

import re
import signal
import time

import pytest
from jobs import SOURCE, finish
from scripts import launch, line_of, python, start_launch, write_script

pytestmark = pytest.mark.cpu_build

LOOP = """
    model = lockstep.DataParallel(nn.Linear(2, 2))
    for step in range(3):
        if rank == 1 and step == 2:
            {}
        model(torch.ones(4, 2)).sum().backward()
"""


def test_one_ranks_exception_is_shown_once_and_ends_the_job(tmp_path):
    script = write_script(tmp_path, LOOP.format("{}['absent']"))
    result = launch(3, script, status=1)
    assert result.err.count("Traceback") == 1 and "{}['absent']" in result.err
    assert result.err.count("[rank 1] KeyError: 'absent'") == 1
    assert f"[rank 2] stopped at {line_of(script, 'backward')}" in result.err
    assert "exit(1)" not in result.err and "died" not in result.err


# The regular expression holds the GIL while it runs.
@pytest.mark.parametrize("stall", ["time.sleep(99)", "__import__('re').match('(a*)*b', 'a' * 99)"])
def test_a_hang_names_the_line_of_each_rank(stall, tmp_path):
    script = write_script(tmp_path, LOOP.format(stall))
    err = launch(2, script, status=1, env={"LOCKSTEP_TIMEOUT_S": 6}).err
    assert re.search(f"rank 0: waiting .* now at {line_of(script, 'backward')}\n", err), err
    assert re.search(f"rank 1: in its own code.* now at {line_of(script, stall)}\n", err), err
    assert "`with lockstep.group.slow_section():`" in err


def test_a_forked_worker_does_not_hide_its_ranks_death(tmp_path):
    script = write_script(tmp_path, LOOP.format("os._exit(3) if os.fork() else time.sleep(99)"))
    assert "rank 1 has died" in launch(2, script, status=3).err


def interrupt(script):
    job = start_launch(2, script)
    assert job.stdout.readline() == "ready\n"
    # By then rank 0 waits in a collective, for a rank that is still in its own code.
    time.sleep(0.1)
    job.send_signal(signal.SIGINT)
    return finish(job, status=None, timeout=60)


def test_after_ctrl_c_a_script_can_still_use_its_model(tmp_path):
    body = """
        model = lockstep.DataParallel(nn.Linear(2, 2))
        try:
            loader = torch.utils.data.DataLoader(torch.ones(10**6, 2), 4, num_workers=1)
            for step, x in enumerate(loader):
                model(x).sum().backward()
                time.sleep(0.4 * rank)
                if step == 3:
                    print("ready", flush=True)
        except KeyboardInterrupt:
            print(len(set(lockstep.group.all_gather_object(step))), len(model(x)))
    """
    result = interrupt(write_script(tmp_path, body))
    assert (result.status, result.out) == (0, "1 4\n"), result.err


@pytest.mark.parametrize("before", ["", "lockstep.DataParallel(nn.Linear(2, 2))(torch.ones(4, 2))"])
def test_ctrl_c_outside_the_loop_ends_the_script_as_usual(before, tmp_path):
    body = f"""
        {before}
        lockstep.group.barrier()
        print("ready", flush=True)
        time.sleep(99)
    """
    result = interrupt(write_script(tmp_path, body))
    assert (result.status, result.err.count("\nKeyboardInterrupt")) == (130, 1), result.err
    assert "died" not in result.err and "exit(" not in result.err


def test_no_message_names_a_remedy_in_cpp():
    out_of_reach = "activation_check|check_port|match_weights|stock_optim|adamw_sgd|optim/optimizer"
    files = [
        path
        for folder in ("comm", "core/*")
        for path in SOURCE.glob(f"{folder}/**/*.cpp")
        if not re.search(out_of_reach, str(path.relative_to(SOURCE)))
    ]
    literal = r'"(?:[^"\\\n]|\\.)*"'
    texts = [
        "".join(part[1:-1] for part in re.findall(literal, joined)).replace("{{}}", "{}")
        for path in [*files, *SOURCE.glob("core/*/*.h"), *SOURCE.glob("core/d*.cpp")]
        for joined in re.findall(rf"(?:{literal}\s*)+", re.sub(r"//.*", "", path.read_text()))
    ]
    never_in_python = re.compile(r"^\S*$|traceEvents|to_device\(batch|Layer>, and|loader->").search
    texts = [text for text in texts if not never_in_python(text)]
    program = "import sys, lockstep; print(lockstep._C.reworded(sys.argv[1]))"
    is_cpp = re.compile(r"::|->|ddp\.|\(\{\}, 0\)|= (true|false)|(?<!lockstep\.)group\.\w").search
    assert sum(map(bool, map(is_cpp, texts))) > 20
    assert not list(filter(is_cpp, python("-c", program, "\n".join(texts)).out.splitlines()))
