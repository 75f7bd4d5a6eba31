"""The simulator finds each planted fault, and passes the same program once it is mended."""

import json

import pytest
from jobs import BUILD, SIMULATE, run, simulate

PLANTED = BUILD / "tests/simulator/planted"


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("work_wait", "aten::sum reads memory that ncclAllReduce writes on another stream"),
        ("prefetch_wait", "aten::add_ reads memory that a copy to the GPU writes on another"),
        ("record_stream", "reuses the memory of a freed tensor that aten::add_ may still be using"),
        ("columns", "aten::fill_ writes memory that aten::fill_ writes"),
        ("gpu_0", "this rank uses cuda:0, but its own GPU is cuda:1"),
        ("own_thread", "this rank uses cuda:0, but its own GPU is cuda:1"),
        ("bad_index", "aten::index_select failed: index out of range"),
    ],
)
def test_a_fault_that_a_real_gpu_may_hide(tmp_path, name, said):
    result, ranks = simulate(tmp_path, PLANTED, name, status=1)
    assert said in result.err
    assert any(said in fault for rank in ranks for fault in rank["faults"])
    _, ranks = simulate(tmp_path, PLANTED, name, "mended")
    assert [(rank["gpus_used"], rank["faults"]) for rank in ranks] == [([0], []), ([1], [])]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("cpu_operand", "Expected all tensors to be on the same device"),
        ("cpu_weight", "Expected all tensors to be on the same device"),
        ("memory", "CUDA out of memory. Tried to allocate 512.00 MiB"),
        ("host_read", "host code crashes if it reads a GPU tensor"),
        ("cudnn_only", "the simulator cannot run aten::cudnn_affine_grid_generator"),
        ("sparse_kernel", "the simulator cannot run the kernel"),
        ("wait_in_graph", "cannot be a CUDA graph, since it does what a capture forbids"),
    ],
)
def test_an_error_that_ends_the_program(tmp_path, name, said):
    program = ["--memory-mib", 500, PLANTED, name]
    result, _ = simulate(tmp_path, *program, gpus=1, status=None)
    assert result.status != 0
    assert said in result.err
    simulate(tmp_path, *program, "mended", gpus=1)


def test_the_host_runs_ahead_of_a_stream_that_waits(tmp_path):
    result, _ = simulate(tmp_path, "--nccl", "1s:5:1", PLANTED, "run_ahead")
    assert result.out == "ahead, 15\n" * 2


def test_the_report_counts_what_a_program_adds(tmp_path):
    (before,), (after,) = (
        simulate(tmp_path, PLANTED, "counts", *more, gpus=1)[1] for more in ([], ["more"])
    )
    added = {name: after[name] - before[name] for name in before if isinstance(before[name], int)}
    # A convolution is one launch, and the sum of so many elements is a fill and a kernel.
    assert (added["launches"], added["host_syncs"], added["collectives"]) == (3, 1, 1)
    assert 30 << 20 <= added["peak_bytes"] <= 32 << 20
    assert after["operators"]["aten::convolution"] == 1


def test_data_parallel_adds_no_wait_to_a_step_and_still_compares_the_batches(tmp_path):
    program = BUILD / "tests/simulator/both_forms"

    def waits(form, steps):
        return simulate(tmp_path, program, form, steps)[1][0]["host_syncs"]

    for form in ("whole", "shares"):
        assert waits(form, 8) - waits(form, 4) == 4
    result, _ = simulate(tmp_path, program, "other_batches", 8, status=1)
    assert "got another batch on rank 1" in result.err
    assert result.out.count("step") <= 2 * 2


def test_a_killed_rank_is_in_the_report(tmp_path):
    _, ranks = simulate(tmp_path, PLANTED, "killed", gpus=3, status=137)
    assert [rank["gpus_used"] for rank in ranks] == [[0], [1], [2]]
    assert all(rank["launches"] > 0 for rank in ranks)


def test_bad_options_are_refused(tmp_path):
    for said, *arguments in [
        ("--gpus takes a whole number from 1 to 64", "--gpus", "two", PLANTED),
        ("--memory-mib takes a whole number", "--memory-mib=24GB", PLANTED),
        ("--nccl takes ACTION:PLACE", "--nccl", "hang", PLANTED),
        ("--nccl takes ACTION:PLACE", "--nccl", "freeze:init", PLANTED),
        ("--capability takes a compute capability", "--capability", "sm_75", PLANTED),
        ("the ranks go from 0 to 1", "--nccl", "hang:3:2", PLANTED),
        ("no option --gpu.", "--gpu", 2, PLANTED),
        ("cannot write", "--report", tmp_path / "absent/report.json", PLANTED),
        ('no program "absent"', "absent"),
        ("name a program", "--shapes-only"),
    ]:
        assert said in run(SIMULATE, *arguments, status=2).err


def test_the_installed_simulator_works_wherever_it_is_moved(tmp_path):
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "installed")
    programs = (tmp_path / "installed").rename(tmp_path / "moved here") / "bin"
    job = [programs / "trainer", "model.name=mlp", "train.max_steps=2"]
    run(programs / "lockstep-simulate", "--report=report.json", *job, cwd=tmp_path)
    ranks = json.loads((tmp_path / "report.json").read_text())
    assert [rank["gpus_used"] for rank in ranks] == [[0], [1]]
    assert (tmp_path / "runs/default/model.safetensors").exists()
