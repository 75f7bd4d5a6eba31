"""What only the simulator can show of the trainer: its waits, its GPUs and its memory."""

import json
import re

import pytest
import torch
from hollow import hollow_model, token_rows
from jobs import BUILD, SOURCE, metrics, simulate, write_config
from photos import photo_folder
from safetensors.torch import save_file

TRAINER = BUILD / "bin/trainer"
TINY_QWEN = {"vocabulary": 300, "hidden": 128, "intermediate": 96, "layers": 2, "heads": (2, 1)}


def language_job(folder, sizes, rows, **sections):
    config = {
        "task": "sft",
        "model": {"name": "causal_lm", "weights": hollow_model(folder / "base", **sizes)},
        "data": {"format": "jsonl", "train": token_rows(folder / "data.jsonl", rows)},
    }
    for name, section in sections.items():
        config[name] = config.get(name, {}) | section
    return write_config(folder / "job.yaml", **config)


def image_job(folder):
    photos = photo_folder(folder / "photos", {"cat": "chelsea", "cup": "coffee"}, 20)
    return write_config(
        folder / "job.yaml",
        model={"name": "resnet18", "sync_batch_norm": True},
        data={"format": "image_folder", "train": photos, "image_size": 32, "workers": 3},
        train={"batch_size": 4, "precision": "fp16", "mixup": 0.8, "ema_decay": 0.9},
    )


JOBS = {
    "vmamba": lambda _: ["model.width=8", "train.batch_size=4", "train.precision=bf16"],
    "images": lambda folder: [image_job(folder)],
    "sft": lambda folder: [
        language_job(folder, TINY_QWEN, range(5, 45), model={"dtype": "bf16"}),
        *("train.batch_size=4", "train.micro_batch_size=1", "train.sharding=full"),
    ],
}


@pytest.mark.parametrize(("name", "log_every"), [("vmamba", 100), ("images", 1), ("sft", 1)])
def test_a_steady_step_waits_once_and_keeps_to_its_gpu(tmp_path, name, log_every):
    job = [*JOBS[name](tmp_path), "data.val=null", "train.clip_norm=1"]
    job += [f"train.log_every={log_every}"]
    short, long = (
        simulate(tmp_path, TRAINER, *job, f"train.max_steps={n}", f"output={tmp_path}/{n}")[1]
        for n in (3, 7)
    )
    for rank, (before, after) in enumerate(zip(short, long, strict=True)):
        assert after["gpus_used"] == [rank]
        assert after["launches"] > before["launches"]
        assert after["host_syncs"] - before["host_syncs"] <= 4
        assert after["pageable_uploads"] == before["pageable_uploads"]
    if name == "sft":
        attention = [name for name in long[0]["operators"] if "attention" in name]
        assert attention == ["aten::_flash_attention_backward", "aten::_flash_attention_forward"]


def test_batches_do_not_pile_up_on_the_gpu(tmp_path):
    data = {"input": torch.zeros(16, 3 << 19), "labels": torch.arange(16) % 2}
    save_file(data, tmp_path / "data.safetensors")
    config = write_config(
        tmp_path / "job.yaml",
        model={"name": "mlp", "hidden": [1]},
        data={"format": "tensors", "train": "data.safetensors", "workers": 6},
        train={"batch_size": 2},
    )
    job = ["--shapes-only", TRAINER, config]
    short, long = (
        simulate(tmp_path, *job, f"train.max_steps={n}", f"output={tmp_path}/{n}", gpus=1)[1][0]
        for n in (1, 40)
    )
    batch = data["input"][:2].nbytes
    assert long["peak_bytes"] - short["peak_bytes"] <= 3 * batch


def test_a_slow_collective_is_counted_where_the_gpu_waits(tmp_path):
    job = ["model.name=mlp", "data.val=null", "train.max_steps=3", "train.log_every=3"]
    job += [
        "model.hidden=[4]",
        "train.clip_norm=1",
        "train.trace_steps=1",
        f"output={tmp_path}/job",
    ]
    # The last collective is that of the gradient norm, which the host never waits for.
    last = simulate(tmp_path, TRAINER, *job, f"output={tmp_path}/first")[1][0]["collectives"]
    simulate(tmp_path, f"--nccl=3s:{last}", TRAINER, *job)
    (line,) = metrics(tmp_path / "job", "train")
    assert line["optimizer_ms"] >= 1000
    events = json.loads((tmp_path / "job/trace.json").read_text())["traceEvents"]
    events = [event for event in events if event["pid"] == 1]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = {tracks[e["tid"]]: e["dur"] for e in events if e["name"] == "optimizer"}
    assert spans["GPU"] >= 3e6 > spans["program"]


def assert_estimate_holds(folder, job, sharding):
    table = simulate(folder, "--shapes-only", TRAINER, "check", *job)[0].out
    estimate = int(re.search(rf"^{sharding} .* (\d+)$", table, re.MULTILINE)[1])
    settings = [f"train.sharding={sharding}", "train.max_steps=3"]
    _, ranks = simulate(folder, "--shapes-only", TRAINER, *job, *settings)
    peak = max(rank["peak_bytes"] for rank in ranks) >> 20
    print(f"estimated {estimate} MiB, and the peak was {peak}")
    assert estimate == pytest.approx(peak, rel=0.15)
    assert metrics(folder / "job", "train")[-1]["peak_gpu_mib"] == ranks[0]["peak_bytes"] >> 20
    return table


def test_the_estimate_for_vmamba_t(tmp_path):
    photos = photo_folder(tmp_path / "photos", {"cat": "chelsea", "cup": "coffee"}, 32)
    config = write_config(
        tmp_path / "job.yaml",
        model={"name": "vmamba_tiny_s1l8"},
        data={"format": "image_folder", "train": photos},
        train={"batch_size": 64, "precision": "bf16", "log_every": 1},
    )
    table = assert_estimate_holds(tmp_path, [config], "none")
    (saved,) = (tmp_path / "job/checkpoints").glob("step-*/rank-0.safetensors")
    on_host = int(re.search(r"host memory.*\n.*\n +none +(\d+)", table)[1])
    assert on_host == pytest.approx(saved.stat().st_size >> 20, rel=0.02)


def test_the_estimate_for_lora_on_the_layers_of_a_7b_model(tmp_path):
    config = language_job(
        tmp_path,
        {"layers": 4},
        [2048] * 12,
        model={"dtype": "bf16", "lora": {"rank": 16}},
        train={"batch_size": 4, "activation_checkpointing": True, "log_every": 1},
    )
    assert_estimate_holds(tmp_path, [config], "full")


@pytest.mark.parametrize("recomputes", [False, True])
def test_autocast_does_not_raise_the_peak_of_full_sharding(tmp_path, recomputes):
    sizes = TINY_QWEN | {"hidden": 1024, "intermediate": 4096, "layers": 12, "heads": (8, 2)}
    train = {"batch_size": 4, "sharding": "full", "activation_checkpointing": recomputes}
    job = ["--shapes-only", TRAINER, language_job(tmp_path, sizes, [64] * 12, train=train)]
    peaks = {}
    for precision in ("fp32", "bf16"):
        settings = [f"train.precision={precision}", f"output={tmp_path}/{precision}"]
        _, ranks = simulate(tmp_path, *job, *settings, "train.max_steps=2", gpus=4)
        peaks[precision] = max(rank["peak_allocated_bytes"] for rank in ranks)
    print(peaks)
    assert peaks["bf16"] <= peaks["fp32"]


def test_with_frozen_weights_autocast_adds_at_most_the_cast_of_one(tmp_path):
    sizes = TINY_QWEN | {"hidden": 512, "intermediate": 2048, "layers": 16, "heads": (8, 2)}
    train = {"batch_size": 4, "sharding": "full", "activation_checkpointing": True, "max_steps": 2}
    job = language_job(tmp_path, sizes, [64] * 12, train=train, model={"lora": {"rank": 16}})
    peaks = {}
    for precision in ("fp32", "bf16"):
        settings = [f"train.precision={precision}", f"output={tmp_path}/{precision}"]
        _, ranks = simulate(tmp_path, "--shapes-only", TRAINER, job, *settings, gpus=4)
        peaks[precision] = max(rank["peak_allocated_bytes"] for rank in ranks)
    assert peaks["bf16"] <= peaks["fp32"] + 2 * 512 * 2048


def test_a_model_that_does_not_fit_says_what_would_help(tmp_path):
    job = [SOURCE / "configs/default.yaml", "model.name=resnet50", f"output={tmp_path}"]
    job += ["model.width=null", "model.depths=null", "train.max_steps=2"]
    result, _ = simulate(tmp_path, "--shapes-only", "--memory-mib=300", TRAINER, *job, status=1)
    assert "CUDA out of memory" in result.err
    assert "train.sharding=full" in result.err
