"""Each release's programs, command lines and stopped runs, against this build once installed."""

import functools
import hashlib
import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
import tomllib
from jobs import BUILD, finish, metrics, run, start
from safetensors.torch import load_file

RELEASES = sorted(path for path in Path(__file__).resolve().parent.glob("[0-9]*") if path.is_dir())
COMMANDS = {release: tomllib.loads((release / "commands.toml").read_text()) for release in RELEASES}
CHECKS = [(release, name) for release in RELEASES for name in COMMANDS[release]["checks"]]
RUNS = [
    (release, job.parent.name) for release in RELEASES for job in release.glob("runs/*/job.yaml")
]
# The root mean square of the weights' errors. See README.md for the margins on either side.
TOLERANCES = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 1e-3}


def label(value):
    return value.name if isinstance(value, Path) else None


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", BUILD, "--prefix", folder)
    return folder


@pytest.fixture(scope="module")
def programs(prefix, tmp_path_factory):
    """Builds a release's programs when they are first asked for, and returns their folder."""

    @functools.cache
    def build(release):
        folder = tmp_path_factory.mktemp("programs")
        found = f"-Dlockstep_ROOT={prefix}"
        run("cmake", "-S", release / "programs", "-B", folder, "-DCMAKE_BUILD_TYPE=", found)
        assert f"lockstep_DIR:PATH={prefix}/" in (folder / "CMakeCache.txt").read_text()
        return folder, finish(start("cmake", "--build", folder), status=None, timeout=800)

    def built(release):
        folder, result = build(release)
        assert result.status == 0, result.out + result.err
        return folder

    return built


def run_line(line, folder, *path, status=0):
    """Runs on the CPU, and finds programs in the folders of `path` before any others."""
    env = {"PATH": ":".join(map(str, [*path, os.environ["PATH"]])), "CUDA_VISIBLE_DEVICES": ""}
    return run(*shlex.split(line), cwd=folder, env=env, status=status)


def has_mpi(prefix):
    lines = run(prefix / "bin/trainer", "--version").out.splitlines()
    return not any(line.split()[:2] == ["MPI", "none"] for line in lines)


@pytest.mark.parametrize("release", RELEASES, ids=label)
def test_no_released_file_has_changed(release):
    lines = (release / "SHA256SUMS").read_text().splitlines()
    listed = {name: digest for digest, name in (line.split(maxsplit=1) for line in lines)}
    found = {
        str(path.relative_to(release)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in release.rglob("*")
        if path.is_file() and path.name != "SHA256SUMS" and "__pycache__" not in path.parts
    }
    changed = sorted({name for name, _ in listed.items() ^ found.items()})
    assert not changed, (
        f"Released files are never edited, added or removed, but these of {release.name} were: "
        f"{', '.join(changed)}. Restore them, and change lockstep so that they pass as they are."
    )


@pytest.mark.parametrize("release", RELEASES, ids=label)
def test_every_key_is_used_in_a_line_that_succeeds(release):
    checks = [check for check in COMMANDS[release]["checks"].values() if "status" not in check]
    words = [word for check in checks for line in check["lines"] for word in shlex.split(line)]
    assert not set(COMMANDS[release]["keys"].split()) - {word.split("=")[0] for word in words}


@pytest.mark.parametrize(("release", "name"), CHECKS, ids=label)
def test_a_command_line_still_works(release, name, prefix, programs, tmp_path):
    check = COMMANDS[release]["checks"][name]
    if check.get("needs_mpi") and not has_mpi(prefix):
        pytest.skip("this build has no MPI")
    path = [prefix / "bin", *([programs(release)] if check.get("needs_programs") else [])]
    folder = shutil.copytree(release, tmp_path / release.name)
    for line in check["lines"]:
        if check.get("needs_mpi"):  # The changelog's upgrade step for the mpi backend.
            line = line.replace("lockstep-run -n", "mpirun -np")
        result = run_line(line, folder, *path, status=check.get("status", 0))
    assert check.get("says", "") in result.out + result.err
    assert [file for file in check.get("leaves", []) if not (folder / file).exists()] == []


def number_format(config):
    return config["model"].get("dtype", config["train"].get("precision", "fp32"))


def weight_error(path, reference):
    found, wanted = load_file(path), load_file(reference)
    layouts = [{name: (t.dtype, t.shape) for name, t in each.items()} for each in (found, wanted)]
    assert layouts[0] == layouts[1]
    squares = sum((found[name].double() - wanted[name].double()).square().sum() for name in wanted)
    return float(squares / sum(tensor.numel() for tensor in wanted.values())) ** 0.5


def resumptions():
    """Each run on the two ranks that wrote it, and each one in fp32 also on one or on three.

    In 16 bits, another split of the batch rounds differently, and may overflow in another step.
    """
    for index, (release, name) in enumerate(sorted(RUNS)):
        yield release, name, 2
        if number_format(json.loads((release / "runs" / name / "job.yaml").read_text())) == "fp32":
            yield release, name, (1, 3)[index % 2]


@pytest.mark.parametrize(("release", "name", "ranks"), list(resumptions()), ids=label)
def test_a_stopped_run_ends_as_the_uninterrupted_one(release, name, ranks, prefix, tmp_path):
    folder = shutil.copytree(release, tmp_path / release.name)
    stored = folder / "runs" / name
    config = json.loads((stored / "job.yaml").read_text())
    output = stored / "output"
    before = metrics(output, "train")
    result = run_line(
        f"lockstep-run -n {ranks} trainer runs/{name}/job.yaml", folder, prefix / "bin"
    )

    # A run that started afresh would reach the same weights, but log other times for its steps.
    after = metrics(output, "train")
    assert f"Resuming from the checkpoint of step {before[-1]['step']}." in result.out
    assert after[: len(before)] == before
    assert [line["step"] for line in after] == list(range(1, config["train"]["max_steps"] + 1))

    references = sorted((stored / "reference").rglob("*.safetensors"))
    assert references
    for reference in references:
        error = weight_error(output / reference.relative_to(stored / "reference"), reference)
        assert error < TOLERANCES[number_format(config)], reference
