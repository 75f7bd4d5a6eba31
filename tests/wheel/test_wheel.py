"""The wheel of `./run wheel`, in a fresh virtual environment with no compiler on its PATH."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from jobs import SOURCE, run
from scripts import SCRIPTS, ported


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    wheel = max(SOURCE.glob("dist/*.whl"), key=os.path.getmtime)
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--quiet", "--no-compile", wheel, env={"PYTHONPATH": ""})
    yield folder
    shutil.rmtree(folder)


def run_in(venv, *command, **options):
    """With none of this process's variables, and none of the machine's GPUs."""
    variables = f"PATH={venv}/bin", f"HOME={venv}", "CUDA_VISIBLE_DEVICES="
    return run(shutil.which("env"), "-i", *variables, *command, **options)


def test_a_script_trains_on_two_ranks_and_on_simulated_gpus(venv, tmp_path):
    run_in(venv, "python", SCRIPTS / "bound_forward.py", "one.pt", cwd=tmp_path)
    script = ported(SCRIPTS / "bound_forward.py", tmp_path)
    run_in(venv, "lockstep-run", "-n", 2, script, "cpu.pt", cwd=tmp_path)
    run_in(venv, "lockstep-simulate", script, "gpu.pt", "cuda", cwd=tmp_path)
    one, *others = (torch.load(tmp_path / f"{name}.pt", "cpu") for name in ("one", "cpu", "gpu"))
    torch.testing.assert_close(others, [one, one])


def test_the_trainer_runs_its_default_job(venv, tmp_path):
    out = run_in(venv, "lockstep-run", "-n", 2, "trainer", "output=run", cwd=tmp_path).out
    assert float(re.findall(r"^val .* accuracy (\S+)", out, re.M)[-1]) > 0.8
    assert list(venv.rglob("share/lockstep/python/lockstep_helper/__main__.py"))


def test_it_needs_no_library_of_the_build(venv):
    (package,) = venv.glob("lib/*/site-packages/lockstep")
    files = [*package.glob("bin/*"), *package.rglob("*.so*"), *package.glob("libexec/*/*")]
    needed = "".join(run(Path("/usr/bin/ldd"), path).out for path in files)
    assert "libtiff" in needed and str(SOURCE) not in needed
