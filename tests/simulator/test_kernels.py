"""lockstep's kernels on a GPU: their machine code, their grids, and which ones a job launches."""

import shutil
from pathlib import Path

import pytest
from jobs import BUILD, LOCKSTEP_RUN, SIMULATE, SOURCE, metrics, run, simulate
from kernel_code import WORK, cost_of
from sass import read_kernels
from test_trainer import TINY_QWEN, TRAINER, language_job

ONE_STEP = ["train.max_steps=1", "data.val=null"]


def kernels_of(rank):
    return {each["name"]: each for each in rank["kernels"]}


@pytest.fixture(scope="module")
def code():
    """The limits hold for the compiler that the kernels were shaped with."""
    tools = Path(shutil.which("cuobjdump") or "absent").parent
    if not tools.is_absolute() or "release 13.0" not in run(tools / "nvcc", "--version").out:
        pytest.skip("it needs CUDA 13.0, with cuobjdump")
    library = BUILD / "lib/liblockstep_ops.so"
    if "sm_90" not in run(tools / "cuobjdump", "--list-elf", library).out:
        pytest.skip("this build has no code for sm_90")
    return read_kernels(library, tools)


def test_no_kernel_spills_or_takes_over_128_registers(code):
    assert {name: each.spilled_bytes for name, each in code.items() if each.spilled_bytes} == {}
    assert 64 < max(each.registers for each in code.values()) <= 128


def test_every_kernel_waits_for_its_loads_together(code):
    assert {name.split("<")[0] for name in code} == {name.split("<")[0] for name in WORK}
    for name, work in WORK.items():
        assert 1 <= cost_of(code[name], work).waits <= 3, name


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("scan<Bf16, OneState>", 35),
        ("scan_backward<Bf16, OneStateBackward>", 80),
        ("scan<Bf16, ManyStates>", 150),
        ("scan_backward<Bf16, ManyStates>", 400),
    ],
)
def test_the_scans_instructions_for_an_element(code, name, most):
    assert most / 2 < cost_of(code[name], WORK[name]).instructions <= most


@pytest.mark.parametrize("model", [{"lora": {"rank": 4}}, {}])
def test_the_norms_of_a_7b_model_fill_the_gpu(tmp_path, model):
    sizes = {"vocabulary": 300, "intermediate": 64, "layers": 1}
    job = language_job(tmp_path, sizes, [2048] * 2, model={"dtype": "bf16"} | model)
    _, (rank,) = simulate(tmp_path, "--shapes-only", TRAINER, job, *ONE_STEP, gpus=1)
    for name in ("add_norm", "add_norm_backward"):
        assert kernels_of(rank)[f"{name}<Bf16, Bf16, Bf16>"]["most_warps"] >= 2112


def test_the_tokens_of_a_batch_are_rounded_up_so_that_shapes_recur(tmp_path):
    sizes = {"vocabulary": 300, "intermediate": 64, "layers": 1}
    job = language_job(tmp_path, sizes, [1000, 1003], model={"dtype": "bf16"})
    _, (rank,) = simulate(tmp_path, "--shapes-only", TRAINER, job, *ONE_STEP, gpus=1)
    # A row has 7 warps in the norm, and 8 in the softmax.
    assert kernels_of(rank)["add_norm<Bf16, Bf16, Bf16>"]["most_warps"] == 7 * 2048
    assert kernels_of(rank)["shifted_exp<Bf16>"]["most_warps"] == 8 * 2048


def test_each_variant_is_checked_before_it_is_used(tmp_path):
    """`eval` runs no backward of its own, so those launches are the checks'."""
    model = ["model.width=8", "train.precision=bf16", f"output={tmp_path}"]
    _, (trained,) = simulate(tmp_path, TRAINER, *model, *ONE_STEP, "train.batch_size=4", gpus=1)
    _, (checked,) = simulate(tmp_path, "--shapes-only", TRAINER, "eval", *model, gpus=1)
    assert kernels_of(checked).keys() == kernels_of(trained).keys()
    assert kernels_of(checked)["scan_backward<Bf16, OneStateBackward>"]["launches"] == 2
    assert kernels_of(checked)["conv_silu_backward<Bf16>"]["launches"] == 1
    assert kernels_of(checked)["bias_gelu_backward<Bf16>"]["launches"] == 1


def test_deterministic_algorithms_give_each_route_a_launch(tmp_path):
    launches = []
    for value in ("false", "true"):
        job = [*ONE_STEP, "model.width=8", "train.batch_size=4", f"train.deterministic={value}"]
        _, (rank,) = simulate(tmp_path, TRAINER, *job, f"output={tmp_path}/{value}", gpus=1)
        launches.append(kernels_of(rank)["scan<float, OneState>"]["launches"])
    assert launches[1] == 4 * launches[0]


def test_upernet_cannot_be_deterministic(tmp_path):
    job = [SOURCE / "configs/shapes.yaml", "model:={name: upernet}", "train.deterministic=true"]
    result, _ = simulate(tmp_path, TRAINER, *job, *ONE_STEP, f"output={tmp_path}", gpus=1, status=2)
    assert "train.deterministic" in result.err


def test_ragged_rows_and_windows_take_flash_attention_as_they_are(tmp_path):
    sizes = TINY_QWEN | {"family": "mistral", "hidden": 256, "heads": (4, 1), "layers": 1}
    peaks = []
    for longest in (8192, 16384):
        (folder := tmp_path / str(longest)).mkdir()
        job = language_job(folder, sizes, [longest, 100, 7], model={"dtype": "bf16"})
        _, (rank,) = simulate(folder, "--shapes-only", TRAINER, job, *ONE_STEP, gpus=1)
        peaks.append(rank["peak_allocated_bytes"])
        attention = {name: n for name, n in rank["operators"].items() if "attention" in name}
        assert attention == {
            f"aten::_flash_attention_{each}": 1 for each in ("forward", "backward")
        }
    # Mistral's window is 4,096 tokens. A mask for it would grow fourfold.
    assert peaks[1] < 2 * peaks[0]


@pytest.mark.parametrize("key", ["train.precision", "model.dtype"])
def test_bf16_is_refused_on_a_gpu_without_it(tmp_path, key):
    job = ["--capability=7.5", TRAINER, f"{key}=bf16", *ONE_STEP, f"output={tmp_path}"]
    result, _ = simulate(tmp_path, *job, status=2)
    assert key in result.err
    assert "this GPU has no bf16" in result.err


def test_fp16_trains_on_a_gpu_without_flash_attention(tmp_path):
    job = [TRAINER, language_job(tmp_path, TINY_QWEN, [5, 30, 9]), "train.precision=fp16"]
    _, (rank,) = simulate(tmp_path, "--capability=7.5", *job, *ONE_STEP, gpus=1)
    assert "aten::_scaled_dot_product_efficient_attention" in rank["operators"]


def test_ranks_share_a_gpu_only_when_told_to(tmp_path):
    job = [SIMULATE, "--no-launch", "--gpus=1", TRAINER, "model.name=mlp", "train.max_steps=3"]
    job += ["train.log_every=1", "data.val=null"]
    assert "would share" in run(LOCKSTEP_RUN, "-n", 3, *job, status=2, cwd=tmp_path).err
    shared = run(LOCKSTEP_RUN, "--share-gpu", "-n", 3, *job, f"output={tmp_path}/shared")
    assert shared.err.count("cuda:0") == 3
    run(*job, f"output={tmp_path}/alone")
    found, alone = (
        [line["loss"] for line in metrics(tmp_path / name, "train")] for name in ("shared", "alone")
    )
    assert found == pytest.approx(alone, rel=1e-5)
