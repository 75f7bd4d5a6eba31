"""How tools/gpu-check runs its steps. They run programs that stand in for the built ones."""

import shutil
import sys

import pytest
from jobs import SOURCE, run


@pytest.fixture
def check(tmp_path):
    (tmp_path / "tools").mkdir()
    shutil.copy(SOURCE / "tools/gpu-check", tmp_path / "tools")
    (tmp_path / "build-gpu/kit").mkdir(parents=True)
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text(
        "__version__ = '2.11'\n"
        "class cuda:\n"
        "    device_count, get_device_capability = lambda: 1, lambda: (9, 0)\n"
    )

    def with_programs(*arguments, status=0, env=None, **programs):
        for name, script in {"trainer": "", **programs}.items():
            folder = tmp_path / "build-gpu/build" / ("tests" if "_tests" in name else "bin")
            path = folder / (name if "_tests" in name else name.replace("_", "-"))
            folder.mkdir(parents=True, exist_ok=True)
            path.write_text(f"#!/bin/sh\n{script}\n")
            path.chmod(0o755)
        variables = {"PYTHON": sys.executable, "PYTHONPATH": tmp_path} | (env or {})
        command = [tmp_path / "tools/gpu-check", *arguments]
        return run(*command, status=status, env=variables, cwd=tmp_path)

    return with_programs


def test_a_failure_shows_its_tail_and_the_next_step_runs(tmp_path, check):
    steps = ["--logs", "my logs", "kernels", "kernel-times"]
    out = check(*steps, status=1, unit_tests="seq 100; exit 1", bench_kernels="echo '| a row'").out
    assert "FAILED\n61\n" in out
    assert "passed\n| a row\n" in out
    assert (tmp_path / "my logs/kernels.log").read_text().split() == [str(n) for n in range(1, 101)]


def test_a_step_that_hangs_is_ended(check):
    result = check("kernel-times", status=1, env={"STEP_LIMIT_S": 1}, bench_kernels="sleep 300")
    assert "it ran out of time" in result.out
    assert result.seconds < 60


def test_an_unknown_step_is_refused_before_any_runs(tmp_path, check):
    result = check("kernel-times", "kernel", status=2, bench_kernels="touch ran")
    assert "there is no step 'kernel'" in result.err
    assert not (tmp_path / "ran").exists()
