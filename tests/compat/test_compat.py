"""The latest release's programs and every release's stored runs, against an installed build."""

import hashlib
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import tomllib
from jobs import BUILD, SOURCE, finish, metrics, run, start
from safetensors import safe_open
from safetensors.torch import load_file

HERE = Path(__file__).resolve().parent
RELEASES = sorted(path for path in HERE.glob("[0-9]*") if path.is_dir())
COMMANDS = tomllib.loads((HERE / "commands.toml").read_text())
RUNS = sorted(job.parent for job in HERE.glob("*/runs/*/job.yaml"))
# The root mean square of the weights' errors. See README.md for the margins on either side.
TOLERANCES = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 1e-3}


def label(value):
    return str(value.relative_to(HERE)).replace("/runs/", "-") if isinstance(value, Path) else None


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", BUILD, "--prefix", folder)
    return folder


@pytest.fixture(scope="module")
def programs(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    found = f"-Dlockstep_ROOT={prefix}"
    run("cmake", "-S", HERE / "programs", "-B", folder, "-DCMAKE_BUILD_TYPE=", found)
    assert f"lockstep_DIR:PATH={prefix}/" in (folder / "CMakeCache.txt").read_text()
    finish(start("cmake", "--build", folder), timeout=800)
    return folder


def run_line(line, folder, *path, status=0):
    """Runs on the CPU, and finds programs in the folders of `path` before any others."""
    env = {
        "PATH": ":".join(map(str, [*path, os.environ["PATH"]])),
        "CUDA_VISIBLE_DEVICES": "",
        "LOCKSTEP_PYTHON": sys.executable,
    }
    return run(*shlex.split(line), cwd=folder, env=env, status=status)


def has_mpi(prefix):
    lines = run(prefix / "bin/trainer", "--version").out.splitlines()
    return not any(line.split()[:2] == ["MPI", "none"] for line in lines)


@pytest.mark.parametrize("release", RELEASES, ids=label)
def test_no_stored_file_has_changed(release):
    lines = (release / "SHA256SUMS").read_text().splitlines()
    listed = {name: digest for digest, name in (line.split(maxsplit=1) for line in lines)}
    found = {
        str(path.relative_to(release)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in release.rglob("*")
        if path.is_file() and path.name != "SHA256SUMS" and "__pycache__" not in path.parts
    }
    changed = sorted({name for name, _ in listed.items() ^ found.items()})
    assert not changed, (
        f"Stored files are never edited, added or removed, but these of {release.name} were: "
        f"{', '.join(changed)}. Restore them, and change lockstep so that they open as they are."
    )


def test_every_key_of_the_release_is_still_a_key():
    # The trainer's own tests hold that page to the keys that it declares.
    keys = re.findall(r"^\| `([\w.]+)` \|", (SOURCE / "docs/config.md").read_text(), re.M)
    assert set(COMMANDS["keys"].split()) - set(keys) == set()


@pytest.mark.parametrize("name", COMMANDS["checks"])
def test_a_command_line_still_works(name, prefix, request, tmp_path):
    check = COMMANDS["checks"][name]
    if check.get("needs_mpi") and not has_mpi(prefix):
        pytest.skip("this build has no MPI")
    path = [prefix / "bin"]
    if check.get("needs_programs"):
        path.append(request.getfixturevalue("programs"))
    for release in RELEASES:
        shutil.copytree(release / "inputs", tmp_path / "inputs", dirs_exist_ok=True)
    for line in check["lines"]:
        result = run_line(line, tmp_path, *path, status=check.get("status", 0))
    assert check.get("says", "") in result.out + result.err
    assert [file for file in check.get("leaves", []) if not (tmp_path / file).exists()] == []


def config_of(stored):
    return json.loads((stored / "job.yaml").read_text())


def number_format(config):
    return config["model"].get("dtype", config["train"].get("precision", "fp32"))


def weight_error(path, reference):
    found, wanted = load_file(path), load_file(reference)
    layouts = [{name: (t.dtype, t.shape) for name, t in each.items()} for each in (found, wanted)]
    assert layouts[0] == layouts[1]
    squares = sum((found[name].double() - wanted[name].double()).square().sum() for name in wanted)
    return float(squares / sum(tensor.numel() for tensor in wanted.values())) ** 0.5


def copy_of(stored, folder):
    """A run's paths start from its release's folder, and may lead to another release's inputs."""
    for release in RELEASES:
        shutil.copytree(release / "inputs", folder / release.name / "inputs")
    return shutil.copytree(stored, folder / stored.relative_to(HERE))


def scores(line):
    return {name: line[name] for name in ("step", "count", "loss")}


def resumptions():
    """Each run on the two ranks that wrote it, and each one in fp32 also on one or on three.

    In 16 bits, another split of the batch rounds differently, and may overflow in another step.
    """
    for index, stored in enumerate(RUNS):
        yield stored, 2
        if number_format(config_of(stored)) == "fp32":
            yield stored, (1, 3)[index % 2]


@pytest.mark.parametrize(("stored", "ranks"), list(resumptions()), ids=label)
def test_a_stopped_run_ends_as_the_uninterrupted_one(stored, ranks, prefix, tmp_path):
    stored = copy_of(stored, tmp_path)
    config = config_of(stored)
    output, reference = stored / "output", stored / "reference"
    before = metrics(output, "train")
    line = f"lockstep-run -n {ranks} trainer runs/{stored.name}/job.yaml"
    result = run_line(line, stored.parents[1], prefix / "bin")

    # A run that started afresh would reach the same weights, but log other times for its steps.
    after = metrics(output, "train")
    assert f"Resuming from the checkpoint of step {before[-1]['step']}." in result.out
    assert "Changed since then" not in result.out
    assert after[: len(before)] == before
    assert [line["step"] for line in after] == list(range(1, config["train"]["max_steps"] + 1))

    wanted = sorted(reference.rglob("*.safetensors"))
    assert wanted
    for weights in wanted:
        error = weight_error(output / weights.relative_to(reference), weights)
        assert error < TOLERANCES[number_format(config)], weights

    # The weights do not show whether the run has kept its split and its way of validating.
    if (reference / "metrics.jsonl").exists():
        for found, known in zip(metrics(output, "val"), metrics(reference, "val"), strict=True):
            assert scores(found) == pytest.approx(scores(known), rel=1e-4)


@pytest.mark.parametrize("stored", [x for x in RUNS if (x / "output/best").is_dir()], ids=label)
def test_stored_weights_score_as_they_did(stored, prefix, tmp_path):
    stored = copy_of(stored, tmp_path)
    folder = f"runs/{stored.name}"
    is_folder = config_of(stored)["model"]["name"] == "causal_lm"
    weights = f"{folder}/output/best/{'' if is_folder else 'model.safetensors'}"
    line = f"trainer eval {folder}/job.yaml model.weights={weights}"
    run_line(line, stored.parents[1], prefix / "bin")

    *trained, scored = metrics(stored / "output", "val")
    with safe_open(stored / "output/best/model.safetensors", "pt") as file:
        step = int(file.metadata()["step"])
    best = next(line for line in trained if line["step"] == step)
    assert scores(scored) | {"step": step} == pytest.approx(scores(best), rel=1e-4)
