"""Projects outside the checkout, against the archive and against a git URL."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from jobs import BUILD, SOURCE, finish, in_namespaces, metrics, run, start, start_ranks


def build_user(folder, *settings):
    source = shutil.copytree(SOURCE / "tests/package/user", folder / "user")
    for name in ("after.cpp", "own_model.cpp", "rings.h"):
        shutil.copy(SOURCE / "examples" / name, source)
    run("cmake", "-S", source, "-B", source / "build", *settings)
    finish(start("cmake", "--build", source / "build", "--parallel", 2), timeout=1500)
    return source / "build"


def accuracy(result):
    return float(result.out.split()[-1])


def test_the_archive_works_wherever_it_is_unpacked(tmp_path):
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path / "packed")
    (archive,) = (tmp_path / "packed").glob("*.tar.gz")
    run("tar", "-xf", archive, "-C", tmp_path)
    prefix = (tmp_path / archive.name.removesuffix(".tar.gz")).rename(tmp_path / "moved here")
    built = build_user(tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    assert accuracy(run("mpirun", "-np", 2, built / "after")) > 0.9
    run(
        built / "own_model", "model.name=small_cnn", "train.max_steps=2", "output=own", cwd=tmp_path
    )

    restore = shutil.copytree(SOURCE / "examples/restore", tmp_path / "restore")
    run("cmake", "-S", restore, "-B", restore / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", restore / "build")
    run(sys.executable, "make_pairs.py", cwd=restore)
    run("mpirun", "-np", 2, "build/restore", "job.yaml", "train.max_steps=2", cwd=restore)
    assert metrics(restore / "runs/restore", "val")[0]["psnr"] > 0

    hidden = "; ".join(f"mount -t tmpfs none '{path}'" for path in (BUILD, SOURCE / "configs"))
    job = f"'{prefix}/bin/lockstep-run' -n 2 '{prefix}/bin/trainer' train.max_steps=20"
    in_namespaces(f"{hidden}; {job}", "--mount", cwd=tmp_path)
    assert metrics(tmp_path / "runs/default", "val")[0]["accuracy"] > 0.5


def test_the_libraries_export_only_what_the_installed_headers_name(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path)
    headers = "".join(path.read_text() for path in tmp_path.glob("include/**/*.h"))
    # A forward declaration does not make a class public.
    known = set(re.findall(r"\w+", re.sub(r"(class|struct) (LOCKSTEP_HIDDEN )?\w+;", "", headers)))
    # The headers use only pointers to these.
    known -= {
        "BackwardCoordinator",
        "Communicator",
        "FlatOptimizer",
        "Parameter",
        "Reducer",
        "Replica",
    }
    for library in (f"liblockstep{part}.so" for part in ("", "_ops", "_data", "_trainer")):
        (path,) = tmp_path.glob(f"lib*/{library}")
        symbols = run("nm", "-DCj", "--defined-only", path).out.splitlines()
        names = [re.sub(r"^\w+( name)? for ", "", symbol) for symbol in symbols]
        assert names
        for name in names:
            parts = re.match(r"[\w:~]+", name)[0].replace("~", "").split("::")
            assert parts[0] == "lockstep", name
            assert set(parts) <= known, name


def test_the_built_in_tasks_need_only_the_installed_headers(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path)
    sources = list(SOURCE.glob("trainer/tasks/*/*"))
    assert sources
    for source in sources:
        # json.h and json_fields.h only wrap nlohmann's parser.
        own = (f"{source.parent.name}/", "common/", "tasks.h")
        allowed = (*(f"trainer/tasks/{part}" for part in own), "io/json")
        for header in re.findall(r"#include <lockstep/(.+)>", source.read_text()):
            assert (
                header.startswith(allowed) or (tmp_path / "include/lockstep" / header).exists()
            ), source


STREAM = """
struct Reader : torch::data::datasets::ChunkDataReader<int> {
  using BatchType = ChunkType;
  ChunkType read_chunk(size_t) override;
  size_t chunk_count() override;
  void reset() override;
};
using Chunks = torch::data::datasets::ChunkDataset<Reader>;
void train(torch::data::datasets::SharedBatchDataset<Chunks> data) {
  auto loader = lockstep::make_data_loader(lockstep::init_process_group(), data, 8);
  for (auto& batch : *loader) batch.size();
}
"""


@pytest.mark.parametrize(
    ("standard", "said"), [(17, "lockstep needs C++20"), (20, "cannot share out a stream")]
)
def test_what_cannot_compile_gets_one_error(tmp_path, standard, said):
    run("cmake", "--install", BUILD, "--prefix", tmp_path)
    source = tmp_path / "user.cpp"
    source.write_text("#include <lockstep/lockstep.h>\n#include <torch/torch.h>\n" + STREAM)
    system = Path(os.environ["CONDA_PREFIX"]) / "include"
    folders = [tmp_path / "include", system, system / "torch/csrc/api/include"]
    flags = [f"-std=c++{standard}", "-fsyntax-only", *(f"-isystem{folder}" for folder in folders)]
    lines = run("clang++", *flags, source, status=1).err.splitlines()
    (error,) = [line for line in lines if "error:" in line]
    assert said in error


def test_fetch_content_without_mpi_or_anything_of_the_trainers(tmp_path):
    origin = tmp_path / "origin"
    shutil.copytree(SOURCE, origin, ignore=shutil.ignore_patterns(".*", "build*", "runs"))
    git = ["git", "-C", origin, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "A copy"]):
        run(*git, *command)
    absent = ["MPI", "GTest", "yaml-cpp", "PNG", "TIFF", "libjpeg-turbo", "hwy"]
    built = build_user(
        tmp_path,
        f"-DGIT=file://{origin}",
        "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
        "-DCMAKE_CXX_FLAGS=",
        *(f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in absent),
    )
    # The project has no build type. lockstep is optimised all the same, and the project is not.
    for entry in json.loads((built / "compile_commands.json").read_text()):
        levels = re.findall(r" (-O\w*)", entry["command"])
        assert levels == ([] if entry["file"].endswith("/after.cpp") else ["-O2"]), entry["file"]
    (launcher,) = built.rglob("bin/lockstep-run")
    assert accuracy(run(launcher, "-n", 2, built / "after")) > 0.9
    assert all(accuracy(finish(rank)) > 0.9 for rank in start_ranks(2, built / "after"))
