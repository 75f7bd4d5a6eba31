"""What the trainer shows the user: on a terminal, in the report and in TensorBoard."""

import contextlib
import html
import json
import os
import re
import select
import signal
import subprocess

import pytest
from jobs import LOCKSTEP_RUN, TRAINER, metrics, run, trainer, write_config
from peers import mlp_job
from photos import photo_folder
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

pytestmark = pytest.mark.cpu_build


def on_a_terminal(*command):
    """Stops a job once it has shown three steps. Returns its status and all that it has shown."""
    ours, theirs = os.openpty()
    job = subprocess.Popen(map(str, command), stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    try:
        while shown.count(b" left") < 3:
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 65536)
        job.send_signal(signal.SIGUSR1)
        with contextlib.suppress(OSError):
            while more := os.read(ours, 65536):
                shown += more
        return job.wait(60), shown.decode()
    finally:
        job.kill()
        os.close(ours)


@pytest.fixture
def endless(tmp_path):
    """It has no validation, whose line would push the progress through any buffer."""
    slow = {"epochs": 1e6, "batch_size": 200, "micro_batch_size": 1}
    return mlp_job(tmp_path, samples=200, data={"val": None}, train=slow)[0]


def test_under_lockstep_run_progress_is_live_and_a_stop_is_no_failure(endless):
    status, shown = on_a_terminal(LOCKSTEP_RUN, "-n", 2, TRAINER, endless)
    assert status == 75
    assert "left\r\x1b[Kstep 2/" in shown
    assert "and saved" in shown.splitlines()[-1]


def test_under_mpirun_progress_comes_in_whole_lines(endless):
    _, shown = on_a_terminal("mpirun", "-np", 2, TRAINER, endless)
    assert re.search(r"left\r+\nstep 2/", shown)
    assert "\x1b" not in shown


def photo_job(folder, **data):
    photos = photo_folder(folder / "photos", {"cat": "chelsea", "cup": "coffee"}, 2)
    return write_config(
        folder / "job.yaml",
        model={"name": "mlp", "hidden": [4]},
        data={"format": "image_folder", "train": photos, "image_size": 8} | data,
        train={"epochs": 1, "batch_size": 8},
    )


def test_names_from_data_and_keys_do_not_steer_the_terminal(tmp_path):
    config = photo_job(tmp_path)
    (tmp_path / "photos/cat").rename(tmp_path / "photos/c\x1b[2Jat")
    (tmp_path / "photos/cup/\x1b]0;title\x07\u202e.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    checked = trainer("check", config, status=2)
    assert r"c\x1b[2Jat" in checked.out
    assert r"\x1b]0;title\x07\u202e.png" in checked.out
    refused = trainer(config, "\x1b[8mkey=1", status=2)
    assert r'no key "\x1b[8mkey"' in refused.err
    assert not set(checked.out + checked.err + refused.err) & set("\x1b\x07\u202e")


def test_the_warnings_of_every_rank_and_attempt_are_in_the_report(tmp_path):
    config = photo_job(tmp_path, skip_unreadable=1, shuffle=False)
    # As the last sample, it falls to the last rank.
    (tmp_path / "photos/cup/z<b>.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-0)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    job = [LOCKSTEP_RUN, "-n", 2, TRAINER, config]
    run(*job, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    run(*job, "train.epochs=2", "distributed.backend=shm")
    warnings = json.loads((tmp_path / "job/run.json").read_text())["warnings"]
    page = (tmp_path / "job/report.html").read_text()
    for pattern in ["this machine has a GPU", r"\[rank 1\] skipped .*z<b>\.png"]:
        (warning,) = [text for text in warnings if re.match(pattern, text)]
        assert f"<li>{warning}</li>" in html.unescape(page)
    assert "z<b>" not in page


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("model.lora.use_dora=true", "The section model.lora has alpha, check_base, dropout, "),
        ("data.name=cats", "The section data has "),
        ("wandb.project=cats", "The top level has checkpoint, data, "),
        ("checkpoint=3", "takes no value. The section checkpoint has "),
        ("optimizer.beta=0.9", 'Did you mean "optimizer.betas"?'),
    ],
)
def test_an_unknown_key_gets_a_suggestion_only_if_one_is_near(setting, said):
    assert said in trainer("check", setting, status=2).err


def test_tensorboard_follows_a_resume_from_an_earlier_step(tmp_path):
    config, _, _ = mlp_job(tmp_path, checkpoint={"every_steps": 3, "keep": 9})
    output, events = tmp_path / "job", tmp_path / "job/events.out.tfevents.lockstep"
    trainer(config, "train.max_steps=6")
    reader = event_accumulator.EventAccumulator(str(output)).Reload()
    times = [point.wall_time for point in reader.Scalars("train/loss")]
    written = events.read_bytes()
    # A kill has torn an event, and come before the checkpoint of step 6.
    events.write_bytes(written + written[:20])
    (output / "checkpoints/step-00000006").rename(tmp_path / "lost")
    trainer(config, "train.max_steps=9", "optimizer.lr=0.01")

    assert events.read_bytes().startswith(written)
    assert [point.wall_time for point in reader.Reload().Scalars("train/loss")[:3]] == times[:3]
    of_the_server = plugin_event_accumulator.EventAccumulator(str(output)).Reload()
    for split in ("train", "val"):
        lines = metrics(output, split)
        assert lines[-1]["step"] == 9
        points = [(point.step, point.value) for point in reader.Scalars(f"{split}/loss")]
        assert points == [(line["step"], pytest.approx(line["loss"])) for line in lines]
        steps = [point.step for point in of_the_server.Tensors(f"{split}/loss")]
        assert steps == [line["step"] for line in lines]
