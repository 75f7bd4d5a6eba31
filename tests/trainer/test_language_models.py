"""Supervised fine-tuning, LoRA and DPO against transformers and PEFT."""

import copy
import json
import math
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from jobs import SOURCE, metrics, run, trainer, write_config
from language import write_lines
from peers import assert_close, from_hub, probe, weights
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

SIZES = {
    "vocab_size": 150,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES = {
    "llama": lambda: transformers.LlamaConfig(
        **SIZES, rope_parameters=dict(LLAMA3), pad_token_id=3
    ),
    "qwen2": lambda: transformers.Qwen2Config(**SIZES, tie_word_embeddings=True),
}


def tokens(count):
    return torch.randint(150, (count,)).tolist()


def make_job(folder, family="qwen2", task="sft"):
    """Seven rows in batches of five, with very uneven numbers of targets and one row with none."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(FAMILIES[family]())
    model.save_pretrained(folder / "base", max_shard_size="40KB" if family == "llama" else "1GB")
    lines = []
    for prompt, answer in [(1, 50), (30, 1), (4, 0), (2, 2), (9, 17), (5, 3), (1, 1)]:
        ids = tokens(prompt + answer)
        sft = {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}
        dpo = {
            "prompt_ids": ids[:prompt],
            "chosen_ids": tokens(answer + 1),
            "rejected_ids": tokens(4),
        }
        lines.append(sft if task == "sft" else dpo)
    write_lines(folder / "data.jsonl", lines)
    config = write_config(
        folder / "job.yaml",
        task=task,
        model={"name": "causal_lm", "weights": "base"},
        data={"format": "jsonl", "train": "data.jsonl", "val": "data.jsonl", "shuffle": False},
        train={"batch_size": 5, "micro_batch_size": 2, "log_every": 1, "clip_norm": None},
        optimizer={"name": "sgd", "lr": 0.1},
        schedule={"name": "constant"},
    )
    return config, model, lines


def log_prob(model, ids, labels):
    logits = model(torch.tensor([ids])).logits[0, :-1]
    return -torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum")


def sft_loss(model, lines):
    count = sum(label != -100 for line in lines for label in line["labels"][1:])
    return -sum(log_prob(model, line["input_ids"], line["labels"]) for line in lines) / count


def dpo_loss(model, reference, lines):
    def reward(prompt, answer):
        row = (prompt + answer, [-100] * len(prompt) + answer)
        return 0.1 * (log_prob(model, *row) - log_prob(reference, *row).detach())

    margins = [
        reward(x["prompt_ids"], x["chosen_ids"]) - reward(x["prompt_ids"], x["rejected_ids"])
        for x in lines
    ]
    return -torch.nn.functional.logsigmoid(torch.stack(margins)).mean()


def assert_trained_alike(folder, model, lines, loss_of):
    """The losses agree, and so does how far each weight moved: under SGD, that is its gradients."""
    start = copy.deepcopy(model.state_dict())
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    for logged, batch in zip(metrics(folder, "train"), (lines[:5], lines[5:]), strict=True):
        sgd.zero_grad()
        loss = loss_of(batch)
        loss.backward()
        sgd.step()
        assert logged["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics(folder, "val")[0]["loss"] == pytest.approx(loss_of(lines).item(), rel=1e-4)
    found = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    moves = [{name: t - start[name] for name, t in s.items()} for s in (found, model.state_dict())]
    assert_close(*moves, 1e-3)


@pytest.mark.parametrize("sharding", ["none", "optimizer", "full"])
@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_sft_equals_transformers(tmp_path, family, ranks, sharding):
    config, model, lines = make_job(tmp_path, family)
    recompute = f"train.activation_checkpointing={ranks == 2}"
    trainer(config, f"train.sharding={sharding}", recompute, ranks=ranks)
    assert_trained_alike(tmp_path / "job", model, lines, lambda batch: sft_loss(model, batch))
    assert [line["count"] for line in metrics(tmp_path / "job", "train")] == [70, 4]


@pytest.mark.parametrize("sharding", ["none", "full"])
def test_dpo_starts_at_ln_2_and_keeps_its_reference_over_a_resume(tmp_path, sharding):
    config, model, lines = make_job(tmp_path, task="dpo")
    trainer(config, f"train.sharding={sharding}", "train.max_steps=1", "data.val=null", ranks=3)
    trainer(config, f"train.sharding={sharding}", "train.max_steps=2", ranks=2)
    reference = copy.deepcopy(model)
    assert_trained_alike(tmp_path / "job", model, lines, lambda x: dpo_loss(model, reference, x))
    first = metrics(tmp_path / "job", "train")[0]
    assert (first["loss"], first["reward_margin"]) == pytest.approx((math.log(2), 0), abs=1e-6)
    assert metrics(tmp_path / "job", "val")[0]["reward_accuracy"] > 0.5


@pytest.mark.cpu_build
def test_eval_scores_dpo_against_the_reference_that_training_had(tmp_path):
    config, model, _ = make_job(tmp_path, task="dpo")
    trainer(config)
    trained = metrics(tmp_path / "job", "val")[-1]["loss"]
    assert trained < math.log(2) - 1e-3
    trainer("eval", config, f"model.weights={tmp_path}/job", f"output={tmp_path}/named")
    trainer("eval", config, "model.weights=null")
    for name in ("named", "job"):
        assert metrics(tmp_path / name, "val")[-1]["loss"] == pytest.approx(trained, rel=1e-5)
    untrained = trainer("eval", config, f"output={tmp_path}/start", status=2)
    assert "model.weights: these weights would be their own reference" in untrained.err

    model.model.norm.weight.data[3] += 1
    model.save_pretrained(tmp_path / "base")
    assert "another reference" in trainer("eval", config, status=2).err
    assert "another reference" in trainer(config, "train.epochs=2", status=2).err
    shutil.rmtree(tmp_path / "base")
    assert "which is gone" in trainer("eval", config, f"model.weights={tmp_path}/job", status=2).err


@pytest.mark.cpu_build
@pytest.mark.parametrize(("task", "rate"), [("sft", 2e-5), ("dpo", 1e-6)])
def test_the_defaults_are_those_of_trl(tmp_path, task, rate):
    _, model, lines = make_job(tmp_path, task=task)
    config = write_config(
        tmp_path / "job.yaml",
        task=task,
        model={"name": "causal_lm", "weights": "base"},
        data={"train": "data.jsonl"},
        train={"epochs": 4, "log_every": 1},
    )
    trainer(config)
    reference = copy.deepcopy(model)
    adamw = torch.optim.AdamW(model.parameters(), rate, weight_decay=0)
    schedule = transformers.get_scheduler("linear", adamw, 0, 4)
    for logged in metrics(tmp_path / "job", "train"):
        adamw.zero_grad()
        loss = sft_loss(model, lines) if task == "sft" else dpo_loss(model, reference, lines)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
        expected = (loss.item(), norm, schedule.get_last_lr()[0])
        assert (logged["loss"], logged["grad_norm"], logged["lr"]) == pytest.approx(expected, 1e-4)
        adamw.step()
        schedule.step()
    assert schedule.last_epoch == 4
    settings = json.loads((tmp_path / "job/run.json").read_text())["settings"]
    assert float(settings["train.clip_norm"]) == 1


@pytest.mark.parametrize(("task", "sharding"), [("sft", "full"), ("dpo", "optimizer")])
def test_lora_loads_in_peft_resumes_and_merges(tmp_path, task, sharding):
    config, model, lines = make_job(tmp_path, task=task)
    lora = [config, "model.lora={rank: 4, alpha: 16, targets: [q_proj, mlp.down_proj]}"]
    trainer(*lora, "train.max_steps=1", f"train.sharding={sharding}", ranks=2)
    trainer(*lora, "train.epochs=2", f"train.sharding={sharding}", ranks=3)
    trainer("eval", *lora)
    trainer(*lora, "train.epochs=2", "model.lora.merge=true", f"output={tmp_path}/merged", ranks=2)

    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "job")
    loss = sft_loss(adapted, lines) if task == "sft" else dpo_loss(adapted, model, lines)
    first, *_, trained, evaluated = (line["loss"] for line in metrics(tmp_path / "job", "val"))
    assert trained == pytest.approx(loss.item(), rel=1e-4) == evaluated
    assert trained < first
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged").state_dict()
    assert_close(merged, adapted.merge_and_unload().state_dict(), 1e-4)


def test_bf16_weights_with_full_sharding(tmp_path):
    config, model, lines = make_job(tmp_path)
    trainer(config, "model.dtype=bf16", "train.sharding=full", ranks=2)
    assert {tensor.dtype for tensor in weights(tmp_path / "job").values()} == {torch.bfloat16}
    expected = sft_loss(model, lines[:5]).item()
    assert metrics(tmp_path / "job", "train")[0]["loss"] == pytest.approx(expected, rel=0.02)


@pytest.mark.cpu_build
def test_a_config_of_transformers_4_and_what_it_may_not_ask_for(tmp_path):
    config, model, lines = make_job(tmp_path, "llama")
    path = tmp_path / "base/config.json"
    old = json.loads(path.read_text())
    old["rope_scaling"] = old.pop("rope_parameters")
    old["rope_theta"] = old["rope_scaling"].pop("rope_theta")
    path.write_text(json.dumps(old))
    trainer("eval", config)
    assert metrics(tmp_path / "job", "val")[0]["loss"] == pytest.approx(
        sft_loss(model, lines).item(), rel=1e-5
    )
    for key, value in [("model_type", "gpt2"), ("hidden_act", "gelu"), ("sliding_window", 8)]:
        path.write_text(json.dumps(old | {key: value}))
        assert f'"{key}" is {json.dumps(value)}' in trainer(config, status=2).err
    path.write_text(json.dumps(old | {"rope_scaling": {"type": "yarn", "factor": 2}}))
    assert "yarn" in trainer(config, status=2).err


@pytest.mark.cpu_build
def test_a_bad_line_is_reported_with_its_number(tmp_path):
    config, _, lines = make_job(tmp_path)
    good = "\ufeff" + json.dumps(lines[0]) + "\r\n\r\n"
    for line, said in [
        ('{"input_ids": [1, 2], "labels": [1', "not JSON"),
        ('{"input_ids": [1, 150], "labels": [1, 2]}', '"input_ids" has 150'),
        ('{"input_ids": [1, 2], "labels": [1]}', "2 input_ids but 1 labels"),
        ('{"text": "hello"}', 'no list "input_ids"'),
        (json.dumps({"input_ids": [1] * 65, "labels": [1] * 65}), "the model takes 64"),
    ]:
        (tmp_path / "data.jsonl").write_text(good + line)
        error = trainer(config, status=2).err
        assert "data.jsonl:3: " in error
        assert said in error


@pytest.mark.cpu_build
def test_smollm2_matches_fine_tunes_and_loads_back(tmp_path):
    base = Path(shutil.copytree(from_hub("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path / "base"))
    chats = [
        [
            {"role": "user", "content": f"What is {n} and {n}?"},
            {"role": "assistant", "content": f"Arr, {2 * n}!"},
        ]
        for n in range(4)
    ]
    write_lines(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    script = SOURCE / "tools/tokenize_chats.py"
    run(sys.executable, script, base, tmp_path / "chats.jsonl", tmp_path / "data.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "data.jsonl").read_text().splitlines()]
    targets = [label for label in lines[1]["labels"] if label != -100]
    assert transformers.AutoTokenizer.from_pretrained(base).decode(targets) == "Arr, 2!<|im_end|>"

    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    ids = torch.tensor([lines[0]["input_ids"]])
    save_file({"input": ids}, base / "input.safetensors")
    assert_close(probe("language_model", base, tmp_path), {"logits": model(ids).logits}, 1e-4)

    paths = [
        f"model.weights={base}",
        *(f"data.{s}={tmp_path}/data.jsonl" for s in ("train", "val")),
    ]
    job = [SOURCE / "configs/sft.yaml", *paths, "train.max_steps=2", "schedule.warmup_steps=0"]
    job += ["optimizer.lr=1e-4", "model.dtype=fp32"]
    trainer(*job, f"output={tmp_path}/whole", ranks=2)
    trainer(*job, f"output={tmp_path}/lora", "model.lora.rank=8", ranks=2)
    with torch.no_grad():
        before = sft_loss(model, lines).item()
        for name, tuned in [
            ("whole", AutoModelForCausalLM.from_pretrained(tmp_path / "whole")),
            ("lora", peft.PeftModel.from_pretrained(model, tmp_path / "lora")),
        ]:
            logged = metrics(tmp_path / name, "val")[-1]["loss"]
            assert before > logged == pytest.approx(sft_loss(tuned, lines).item(), rel=1e-3)
    shutil.rmtree(tmp_path)


@pytest.mark.cpu_build
def test_sft_and_then_dpo_of_smollm2_lower_the_validation_loss_by_default(tmp_path):
    base = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    for split, numbers in [("train", range(4)), ("val", range(4, 7))]:
        rows = [(f"What is {n} and {n}?", f"Arr, {2 * n}!", f"It is {2 * n}.") for n in numbers]
        write_lines(
            tmp_path / f"sft-{split}.jsonl", [{"prompt": q, "completion": a} for q, a, _ in rows]
        )
        write_lines(
            tmp_path / f"dpo-{split}.jsonl",
            [{"prompt": q, "chosen": a, "rejected": b} for q, a, b in rows],
        )
    sft, dpo = (
        write_config(
            tmp_path / f"{task}.yaml",
            task=task,
            model={"name": "causal_lm", "weights": start},
            data={split: f"{task}-{split}.jsonl" for split in ("train", "val")},
        )
        for task, start in [("sft", base), ("dpo", tmp_path / "sft")]
    )
    trainer("eval", sft, f"output={tmp_path}/start")
    trainer(sft)
    shutil.rmtree(tmp_path / "sft/checkpoints")
    trainer(dpo)
    start, tuned, preferred = (
        metrics(tmp_path / name, "val")[-1]["loss"] for name in ("start", "sft", "dpo")
    )
    print(f"SFT: {start:.4f} to {tuned:.4f}. DPO: {math.log(2):.4f} to {preferred:.4f}.")
    assert tuned < start - 0.1
    # A model that equals its reference has a loss of ln 2.
    assert preferred < math.log(2) - 1e-3
    shutil.rmtree(tmp_path)


@pytest.mark.cpu_build
def test_a_resume_needs_the_same_base_under_lora_and_otherwise_none(tmp_path):
    config, model, _ = make_job(tmp_path)
    lora = [config, "model.lora.rank=2", f"output={tmp_path}/lora"]
    trainer(*lora)
    trainer(config, "train.epochs=2", f"output={tmp_path}/whole")
    trainer(config)
    model.save_pretrained(tmp_path / "copy", max_shard_size="40KB")
    trainer(*lora, "train.epochs=2", f"model.weights={tmp_path}/copy", ranks=2)
    trainer("eval", config, f"output={tmp_path}/lora")
    *_, trained, scored = metrics(tmp_path / "lora", "val")
    assert scored["loss"] == pytest.approx(trained["loss"], rel=1e-5)
    model.model.layers[1].mlp.up_proj.weight.data[7, 7] += 1
    model.save_pretrained(tmp_path / "base")
    assert "another base model" in trainer(*lora, "train.epochs=3", ranks=2, status=2).err
    assert "would replace the starting" in trainer(config, f"output={tmp_path}/base", status=2).err

    shutil.rmtree(tmp_path / "base")
    (tmp_path / "job/config.json").unlink()
    trainer(config, "train.epochs=2")
    assert_close(weights(tmp_path / "job"), weights(tmp_path / "whole"), 0)
