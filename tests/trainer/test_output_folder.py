"""Nothing in a run's folder is overwritten, or passed off as something else."""

import html
import json
import shutil
import struct

import pytest
from jobs import TRAINER, checkpoints, in_namespaces, metrics, run, trainer
from peers import assert_close, mlp_job, weights
from safetensors.torch import save_file

pytestmark = pytest.mark.cpu_build


def page(folder):
    return html.unescape((folder / "report.html").read_text())


def files(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_earlier_results_are_moved_aside_and_the_users_files_stay(tmp_path):
    config, _, _ = mlp_job(tmp_path, train={"ema_decay": 0.5})
    output = tmp_path / "job"
    trainer(config)
    shutil.rmtree(output / "checkpoints")
    superseded = output / f"step-{metrics(output, 'train')[-1]['step']}"
    superseded.mkdir()
    shutil.copy(output / "model.safetensors", superseded)
    before = files(output)
    (output / "notes.txt").write_text("mine")
    shutil.copytree(superseded, output / "step-1000")
    assert "earlier-1" in trainer(config, "train.max_steps=1", ranks=2).out
    assert files(output / "earlier-1") == before
    assert (output / "notes.txt").exists()
    assert (output / "step-1000").exists()
    assert len(metrics(output, "train")) == 1


@pytest.mark.parametrize("start", ["model.safetensors", "best/model.safetensors"])
def test_an_output_that_would_replace_the_starting_weights_is_refused(tmp_path, start):
    config, _, _ = mlp_job(tmp_path)
    trainer(config)
    shutil.rmtree(tmp_path / "job/checkpoints")
    before = files(tmp_path / "job")
    (tmp_path / "link").symlink_to(tmp_path / "job")
    result = trainer(config, f"model.weights={tmp_path}/link/{start}", status=2)
    assert "would replace the starting weights" in result.err
    assert files(tmp_path / "job") == before


def test_a_resume_says_and_records_what_changed(tmp_path):
    config, model, data = mlp_job(tmp_path)
    output = tmp_path / "job"
    trainer(config)
    assert "optimizer.lr 0.1, and not of 0.5" in trainer(config, "optimizer.lr=0.5").out
    save_file(data | {"input": -data["input"]}, tmp_path / "data.safetensors")
    save_file(
        {name: -tensor for name, tensor in model.state_dict().items()},
        tmp_path / "start.safetensors",
    )
    out = trainer(config, "optimizer.lr=0.5", "train.epochs=3", ranks=2).out
    assert "optimizer.lr from 0.1 to 0.5" in out
    assert "It is not used" in out
    assert "Weights from" not in out
    changes = json.loads((output / "run.json").read_text())["changes"]
    keys = ["data.train", "data.val", "model.weights", "optimizer.lr", "train.epochs"]
    assert [(change["step"], change["key"]) for change in changes] == [(6, key) for key in keys]
    assert "Changes on resuming" in page(output)
    # The best score so far was of other data.
    assert (output / "earlier-1/best/model.safetensors").exists()

    (tmp_path / "start.safetensors").unlink()
    out = trainer(config, "optimizer.lr=0.5", "train.epochs=4").out
    assert out.count("Changed since") == 1
    assert len(json.loads((output / "run.json").read_text())["changes"]) == 6
    trainer("eval", config)


@pytest.mark.parametrize("keep", [1, 3])
def test_a_diverging_run_keeps_its_last_healthy_checkpoint(tmp_path, keep):
    config, _, _ = mlp_job(
        tmp_path, data={"val": None}, checkpoint={"every_steps": 1, "keep": keep}
    )
    output = tmp_path / "job"
    trainer(config)
    assert len(checkpoints(output)) == keep
    healthy = files(output / "checkpoints/step-00000006")
    result = trainer(config, "train.epochs=50", "optimizer.lr=300", status=1)
    assert "The last healthy checkpoint is that of step 6" in result.out
    assert files(output / "checkpoints/step-00000006") == healthy
    assert len(checkpoints(output)) == keep + 1
    assert "NaN or infinite" in page(output)


def test_eval_stays_out_of_the_runs_record(tmp_path):
    config, _, data = mlp_job(tmp_path)
    output = tmp_path / "job"
    trainer(config)
    charts = page(output).split("<h2>Settings")[0]
    tables = files(output / "validation")
    assert (output / "validation/confusion.csv").exists() and not list(output.glob("*.csv"))
    save_file({name: rows[:5] for name, rows in data.items()}, tmp_path / "test")
    trainer("eval", config, f"data.val={tmp_path}/test", ranks=2)
    line = metrics(output, "val")[-1]
    assert (line["command"], line["data"], line["count"]) == ("eval", f"{tmp_path}/test", 5)
    assert line["weights"] == f"{output}/model.safetensors"
    assert page(output).startswith(charts + "<h2>Scores from eval")
    assert files(output / "validation") == tables
    assert (output / "per_class.csv").read_bytes() != (
        output / "validation/per_class.csv"
    ).read_bytes()

    shutil.copy(output / "model.safetensors", tmp_path / "early")
    trainer("eval", config)
    early_loss = metrics(output, "val")[-1]["loss"]
    trainer(config, "train.epochs=3")
    assert sum("command" in line for line in metrics(output, "val")) == 2
    shutil.copy(tmp_path / "early", output / "model.safetensors")
    said = trainer("eval", config, status=2).err
    assert "the weights of step 6" in said and "gone past them, to step 9" in said
    trainer("eval", config, f"model.weights={output}/model.safetensors")
    assert metrics(output, "val")[-1]["loss"] == early_loss


def test_eval_on_a_read_only_folder(tmp_path):
    config, _, _ = mlp_job(tmp_path)
    trainer(config)
    output = tmp_path / "job"
    script = f"""
        mount --bind {output} {output} && mount -o remount,bind,ro {output}
        {TRAINER} eval {config}
        {TRAINER} predict {config}"""
    result = in_namespaces(script, "--mount", status=2)
    assert f"accuracy {metrics(output, 'val')[-1]['accuracy']:.4f}" in result.out
    assert "nothing was written" in result.out
    assert "read-only. Choose another output" in result.err


def test_a_longer_run_has_the_best_weights_of_an_unbroken_one(tmp_path):
    config, _, _ = mlp_job(tmp_path, optimizer={"lr": 2})
    trainer(config, "train.epochs=3")
    trainer(config, "train.epochs=6")
    trainer(config, "train.epochs=6", f"output={tmp_path}/whole")
    assert metrics(tmp_path / "job", "val") == metrics(tmp_path / "whole", "val")
    assert_close(weights(tmp_path / "job/best"), weights(tmp_path / "whole/best"), 0)


ENTRY = b'"%x":{"dtype":"U8","shape":[],"data_offsets":[0,1]},'
BAD_HEADERS = {
    "objects": lambda: b'{"a":[' + b"{}," * 10**7 + b"0]}",
    "a long shape": lambda: b'{"a":{"dtype":"U8","shape":[' + b"1," * 15 * 10**6 + b"1]}}",
    "a bad last entry": lambda: b"{" + b"".join(ENTRY % n for n in range(560_000)) + b'"z":1}',
    "much metadata": lambda: (
        b'{"__metadata__":{' + b"".join(b'"%x":"",' % n for n in range(2_600_000)) + b'"z":1}}'
    ),
    "only metadata": lambda: (
        b'{"__metadata__":{' + b"".join(b'"%x":"",' % n for n in range(2_600_000)) + b'"z":""}}'
    ),
    "a long string": lambda: b'{"__metadata__":{"a":"' + b"x" * 30 * 10**6 + b'\xff"}}',
    "blank lines": lambda: b"{" + b"\n" * 30 * 10**6 + b"x}",
}


@pytest.mark.parametrize("kind", BAD_HEADERS)
def test_a_vast_bad_header_is_refused_within_a_memory_limit(tmp_path, kind):
    config, _, _ = mlp_job(tmp_path)
    header = BAD_HEADERS[kind]()
    (tmp_path / "start.safetensors").write_bytes(struct.pack("Q", len(header)) + header + b"\0")
    result = run(
        "prlimit", f"--data={300 << 20}", TRAINER, config, env={"OMP_NUM_THREADS": 1}, status=2
    )
    assert "damaged" in result.err


def test_long_metadata_is_read_whole(tmp_path):
    config, model, _ = mlp_job(tmp_path, model={"hidden": None})
    # In escapes of two lengths, some of which lie across the ends of the reader's pieces.
    text = json.dumps({"__metadata__": {"note": '😀"é' * 40_000, "model.hidden": "[40, 30]"}})
    save_file(model.state_dict(), tmp_path / "start.safetensors")
    raw = (tmp_path / "start.safetensors").read_bytes()
    size = struct.unpack("Q", raw[:8])[0]
    header = (text[:-1] + ", ").encode() + raw[9 : 8 + size]
    (tmp_path / "start.safetensors").write_bytes(
        struct.pack("Q", len(header)) + header + raw[8 + size :]
    )
    config.write_text(config.read_text().replace('"hidden": null,', ""))
    assert "model.hidden [40, 30]" in trainer("eval", config).out


def test_a_run_that_falls_back_to_chance_keeps_a_good_checkpoint(tmp_path):
    config, _, _ = mlp_job(
        tmp_path,
        data={"val": None},
        train={"batch_size": 23},
        optimizer={"lr": 0.5},
        checkpoint={"every_steps": 1},
    )
    trainer(config, "train.epochs=100")
    # This much decay takes every weight to zero.
    trainer(config, "train.epochs=120", "optimizer.weight_decay=2")
    assert checkpoints(tmp_path / "job") == [100, 118, 119, 120]


def test_eval_refuses_to_score_the_start_of_an_unfinished_run(tmp_path):
    config, _, _ = mlp_job(tmp_path)
    trainer(config)
    (tmp_path / "job/model.safetensors").unlink()
    assert "would be the starting weights" in trainer("eval", config, status=2).err
