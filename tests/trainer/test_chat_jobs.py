"""What the trainer does around its chats: the cache, long rows, ids and the helper's processes."""

import json
import os
import re
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
from jobs import TRAINER, finish, metrics, start, trainer, wait_until, write_config
from language import make_model, make_tokenizer, token_log_probs, write_image, write_lines
from sample_chats import ANSWER, CHAT, PLAIN, QUESTION, TOKENIZER, rendered, turn
from soak import descendants

pytestmark = pytest.mark.cpu_build


def chats(count, question="What?"):
    return [{"instruction": f"{question} {n}", "output": "So."} for n in range(count)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return folder, make_model(folder, "llama", {"max_position_embeddings": 256})


@pytest.fixture
def job(base, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / "cache"))
    write_lines(tmp_path / "rows.jsonl", chats(6))
    return write_config(
        tmp_path / "job.yaml",
        task="sft",
        model={"name": "causal_lm", "weights": base[0]},
        data={"train": "rows.jsonl"},
        train={"batch_size": 2},
    )


def python_after(folder, commands):
    """A LOCKSTEP_PYTHON that runs those commands of a shell first."""
    script = folder / "python"
    script.write_text(f'#!/bin/sh\ncd {folder}\n{commands}\nexec {sys.executable} "$@"\n')
    script.chmod(0o755)
    return {"LOCKSTEP_PYTHON": script}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_the_cache_is_private_and_is_made_again_when_it_is_damaged(job, tmp_path):
    left_open = tmp_path / "cache/chats-0123456789abcdef"
    left_open.mkdir(mode=0o755, parents=True)
    shown = trainer("check", job, umask=0).out
    [ids] = tmp_path.glob("cache/*/ids.jsonl")
    for path in [left_open, ids.parent, *ids.parent.iterdir()]:
        assert path.stat().st_mode & 0o077 == 0, path

    intact = ids.read_text()
    ids.write_text(intact.replace("[257,", "[256,", 1))
    assert ids.read_text() != intact
    assert trainer("check", job).out == shown
    assert ids.read_text() == intact
    # Without Python, a job can only tell whether it takes the entry for intact.
    no_python = {"LOCKSTEP_PYTHON": tmp_path / "absent"}
    summary = ids.with_name("summary.json")
    for path, damaged in [
        (ids, ""),
        (summary, ""),
        (summary, summary.read_text().replace("258", "7")),
    ]:
        before = path.read_text()
        path.write_text(damaged)
        assert "cannot start the Python" in trainer(job, env=no_python, status=2).err
        path.write_text(before)
    assert "step 3/3" in trainer(job, "train.log_every=1", env=no_python).out


def test_a_file_that_is_saved_while_a_job_starts_is_not_cached_as_the_old_one(job, tmp_path):
    shutil.copy(tmp_path / "rows.jsonl", tmp_path / "old.jsonl")
    write_lines(tmp_path / "new.jsonl", chats(3, "Other"))
    saves = python_after(tmp_path, "cat new.jsonl > rows.jsonl")
    assert "3 training" in trainer("check", job, env=saves).out
    shutil.copy(tmp_path / "old.jsonl", tmp_path / "rows.jsonl")
    assert "6 training" in trainer("check", job).out


def test_a_full_cache_is_named(job, tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    write_lines(tmp_path / "rows.jsonl", chats(200))
    said = trainer("check", job, preexec_fn=limit_files, status=2).err
    assert f"cannot write the cache of tokenized chats in {tmp_path}/cache" in said
    assert "LOCKSTEP_CACHE" in said and "Traceback" not in said
    assert not list(tmp_path.glob("cache/*/ids*"))


def test_a_first_row_that_is_too_long_is_refused_before_the_rest_is_read(job, tmp_path):
    write_lines(tmp_path / "rows.jsonl", [*chats(1, "a" * 300), *chats(5), {"foo": 1}])
    said = trainer(job, status=2).err
    assert "rows.jsonl:1: it has 326 tokens, and the model takes 256" in said


def test_ids_need_no_format_and_only_training_leaves_a_row_out(base, job, tmp_path):
    def row(prompt, answer):
        ids = make_tokenizer().encode("q" * prompt + "a" * answer)
        return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}

    rows = [row(3, 4), row(3, 20), row(20, 5)]
    write_lines(
        tmp_path / "rows.jsonl", [x | {"attention_mask": [1] * len(x["labels"])} for x in rows]
    )
    limited = [job, "data.max_length=10", f"data.val={tmp_path}/rows.jsonl"]
    no_python = {"LOCKSTEP_PYTHON": tmp_path / "absent"}
    assert "2 training and 3 validation" in trainer("check", *limited, env=no_python).out
    trainer("eval", *limited, env=no_python)
    rows[1] = row(3, 7)
    scores = [token_log_probs(base[1], x["input_ids"], x["labels"]).sum().item() for x in rows]
    loss = metrics(tmp_path / "job", "val")[0]["loss"]
    assert loss == pytest.approx(-sum(scores) / 16, rel=1e-5)
    trainer("generate", *limited, "generate.max_new_tokens=1", env=no_python)
    answers = (tmp_path / "job/generations.jsonl").read_text().splitlines()
    assert [json.loads(line)["line"] for line in answers] == [1, 2, 3]

    for name in ("attention_mask", "completion_mask"):
        write_lines(tmp_path / "rows.jsonl", [rows[0] | {name: [1, 1, 1, 0, 1, 1, 1]}])
        assert f'rows.jsonl:1: its "{name}" would change' in trainer(job, status=2).err


def test_rows_that_change_under_a_run_stop_it(job, tmp_path):
    write_lines(tmp_path / "rows.jsonl", [{"input_ids": [1, 2], "labels": [1, 2]}] * 4)
    process = start(TRAINER, job, "train.max_steps=1000000", "train.log_every=1")
    wait_until(lambda: any(x.stat().st_size for x in tmp_path.glob("job/metrics.jsonl")))
    write_lines(tmp_path / "rows.jsonl", [{"input_ids": [1, 3], "labels": [1, 3]}] * 4)
    assert "rows.jsonl has changed since the job read it" in finish(process, status=1).err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_trainer_whose_python_never_starts(job, tmp_path, number):
    # One sleeper leaves the session, and another loses its parent as well.
    stalls = "setsid sleep 600 & (setsid sleep 600 &); touch started; sleep 600"
    process = start(TRAINER, job, env=python_after(tmp_path, stalls))
    wait_until((tmp_path / "started").exists)
    family = descendants(process.pid)
    assert len(family) >= 4
    process.send_signal(number)
    finish(process, status=75 if number == signal.SIGINT else -number, timeout=60)
    wait_until(lambda: not any(map(is_running, family)), timeout=30)


def test_a_signal_ends_the_tokenizing(job, tmp_path):
    write_lines(tmp_path / "rows.jsonl", chats(200_000))
    process = start(TRAINER, job)
    assert any("Tokenizing" in line for line in process.stderr)
    os.kill(process.pid, signal.SIGTERM)
    finish(process, status=75)
    assert not list(tmp_path.glob("cache/*/ids.jsonl"))


def test_a_files_name_and_text_do_not_steer_the_terminal(job, tmp_path):
    rows = tmp_path / "\x1b[2J.jsonl"
    write_lines(rows, chats(2, "\x1b]0;title\x07"))
    checked = trainer("check", job, f"data.train={rows}")
    assert r"\x1b[2J.jsonl" in checked.err
    assert r"\x1b]0;title\x07" in checked.out
    assert not set(checked.out + checked.err) & set("\x1b\x07")


def test_a_template_that_training_was_given_survives_a_merge(tmp_path):
    make_model(tmp_path / "base", "qwen3")
    (tmp_path / "base/chat_template.json").write_text(json.dumps({"chat_template": "the base's"}))
    (tmp_path / "own.jinja").write_text(PLAIN)
    write_lines(tmp_path / "chats.jsonl", [{"messages": CHAT[1:]}])
    config = write_config(
        tmp_path / "job.yaml",
        task="sft",
        model={"name": "causal_lm", "weights": "base", "lora": {"rank": 2}},
        data={"format": "chat", "train": "chats.jsonl", "chat_template": "own.jinja"},
    )
    trainer(config)
    trainer("merge", f"model.weights={tmp_path}/job", f"output={tmp_path}/job")
    templates = (tmp_path / "job/merged").glob("chat_template.*")
    assert [path.read_text() for path in templates] == [PLAIN]


def test_the_trainer_tokenizes_once_and_shows_a_row(tmp_path):
    model = make_model(tmp_path / "base", "qwen2_5_vl")
    (tmp_path / "set").mkdir()
    image = write_image(tmp_path / "set/a.png", 60, 90)
    rows = [{"messages": CHAT, "images": [image], "source": "x"}]
    rows += [{"instruction": f"{n} and 1?", "output": n + 1} for n in range(9)]
    (tmp_path / "set/chats.json").write_text(json.dumps(rows, indent=1))
    config = write_config(
        tmp_path / "job.yaml",
        task="sft",
        model={"name": "causal_lm", "weights": "base"},
        data={"train": "set/chats.json", "shuffle": False},
        train={"batch_size": 1, "max_steps": 1, "log_every": 1},
    )
    cache = {"LOCKSTEP_CACHE": tmp_path / "cache"}
    checked = trainer("check", config, ranks=3, env=cache)
    assert checked.err.count(": row 1\n") == 1
    assert (
        "assistant\n⟦é\\u2028🙂<|im_end|>⟧\n" in checked.out
        and "1 images become 6 tokens" in checked.out
    )
    assert "these columns are not read: source" in checked.out

    no_python = cache | {"LOCKSTEP_PYTHON": tmp_path / "absent"}
    trainer(config, env=no_python)
    chat = [CHAT[0], turn("user", [{"type": "image"}, {"type": "text", "text": QUESTION}]), CHAT[2]]
    ids, count = rendered(chat), len(TOKENIZER.encode(ANSWER)) + 1
    labels = [-100] * (len(ids) - count - 1) + ids[-count - 1 : -1] + [-100]
    loss = -token_log_probs(model, ids, labels, [tmp_path / "set/a.png"]).mean().item()
    assert metrics(tmp_path / "job", "train")[0]["loss"] == pytest.approx(loss, rel=1e-5)
    out = trainer(
        config,
        "data.val_fraction=0.3",
        "train.max_steps=null",
        f"output={tmp_path}/split",
        env=no_python,
    ).out
    assert "step 7/7" in out and "val  step 7" in out
    split = [config, "data.val_fraction=0.3", f"output={tmp_path}/split"]
    trainer("generate", *split, "generate.max_new_tokens=1", env=cache)
    lines = (tmp_path / "split/generations.jsonl").read_text().splitlines()
    starts = [
        n
        for n, x in enumerate((tmp_path / "set/chats.json").read_text().splitlines(), 1)
        if x == " {"
    ]
    write_lines(
        tmp_path / "set/held.json", [rows[starts.index(json.loads(x)["line"])] for x in lines]
    )
    trainer("eval", *split, f"data.val={tmp_path}/set/held.json", env=cache)
    trained, scored = (line["loss"] for line in metrics(tmp_path / "split", "val"))
    assert scored == pytest.approx(trained, rel=1e-5)

    write_lines(tmp_path / "set/chats.json", [rows[1], {"foo": 1}])
    assert "Set LOCKSTEP_PYTHON" in trainer(config, env=no_python, status=2).err
    assert "chats.json:2: it has foo" in trainer(config, env=cache, ranks=2, status=2).err
    write_lines(tmp_path / "set/chats.json", [rows[1], rows[0] | {"images": ["b.png"]}])
    assert re.search(r"chats.json:2: .*b\.png", trainer(config, env=cache, status=2).err)
