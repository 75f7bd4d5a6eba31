"""How ./run makes its environments, with a driver that is made up."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from jobs import SOURCE, run


def checkout_with(folder, programs):
    """Copies ./run to `folder`, with shell scripts in place of these programs. Returns a function
    that makes an environment there."""
    for name, script in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    shutil.copytree(SOURCE / "env", folder / "env")
    copy = shutil.copy(SOURCE / "run", folder)

    def make(name, status=0):
        env = {"PATH": f"{folder}:{os.environ['PATH']}", "LOCKSTEP_ENV": name}
        run(copy, "exec", "true", env=env, status=status)

    return make


@pytest.mark.parametrize(("driver", "build"), [("12.2", "cuda129"), ("13.1", "cuda130")])
def test_the_cuda_environment_fits_the_driver(tmp_path, monkeypatch, driver, build):
    if not (solver := shutil.which("micromamba")):
        pytest.skip("this needs micromamba")
    monkeypatch.delenv("CONDA_OVERRIDE_CUDA", raising=False)
    programs = {
        "nvidia-smi": f"echo '| Driver Version: 535.54   CUDA Version: {driver}   |'",
        "micromamba": f'{solver} "$@" --dry-run; exit 1',  # Solves, and installs nothing.
    }
    make = checkout_with(tmp_path, programs)
    make("cuda", status=1)
    log = (tmp_path / ".env/cuda.log").read_text()
    assert [line.split()[3][:7] for line in log.splitlines() if "+ libtorch " in line] == [build], (
        log
    )


def test_two_installers_never_run_at_once(tmp_path):
    # A second installer that starts before the first has ended fails at mkdir.
    installer = 'mkdir "$0.busy" && sleep 1 && rmdir "$0.busy" && mkdir "$4"'
    make = checkout_with(tmp_path, {"micromamba": installer})
    with ThreadPoolExecutor() as pool:
        list(pool.map(make, ["cpu", "python"]))
    assert len(list(tmp_path.glob(".env/*/.made-from"))) == 2
