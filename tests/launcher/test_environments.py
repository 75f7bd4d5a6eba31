"""How ./run makes its environments, with a driver that is made up."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import SOURCE, run


@pytest.mark.parametrize(("driver", "build"), [("12.2", "cuda129"), ("13.1", "cuda130")])
def test_the_cuda_environment_fits_the_driver(tmp_path, monkeypatch, driver, build):
    if not (solver := shutil.which("micromamba")):
        pytest.skip("this needs micromamba")
    monkeypatch.delenv("CONDA_OVERRIDE_CUDA", raising=False)
    for name, script in [
        ("nvidia-smi", f"echo '| Driver Version: 535.54   CUDA Version: {driver}   |'"),
        ("micromamba", f'{solver} "$@" --dry-run; exit 1'),  # Solves, and installs nothing.
    ]:
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    shutil.copytree(SOURCE / "env", tmp_path / "env")
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LOCKSTEP_ENV": "cuda"}
    run(shutil.copy(SOURCE / "run", tmp_path), "exec", "true", env=env, status=1)
    log = (tmp_path / ".env/cuda.log").read_text()
    assert [line.split()[3][:7] for line in log.splitlines() if "+ libtorch " in line] == [build], (
        log
    )


def test_two_installers_never_run_at_once(tmp_path):
    # A second installer that starts before the first has ended fails at mkdir.
    installer = tmp_path / "micromamba"
    installer.write_text('#!/bin/sh -e\nmkdir "$0.busy"\nsleep 1\nrmdir "$0.busy"\nmkdir "$4"\n')
    installer.chmod(0o755)
    shutil.copytree(SOURCE / "env", tmp_path / "env")
    script = shutil.copy(SOURCE / "run", tmp_path)

    def make(name):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LOCKSTEP_ENV": name}
        run(script, "exec", "true", env=env)

    with ThreadPoolExecutor() as pool:
        list(pool.map(make, ["cpu", "python"]))
    assert len(list(tmp_path.glob(".env/*/.made-from"))) == 2
