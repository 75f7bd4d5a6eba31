"""Qwen2.5-VL, Qwen3 and Mistral, adapters, and generation, against transformers and PEFT."""

import copy
import json
import math

import peft
import pytest
import torch
from jobs import metrics, trainer, write_config
from language import (
    END,
    IMAGE,
    assert_moved_by_gradients,
    load_model,
    make_model,
    make_tokenizer,
    model_inputs,
    token_log_probs,
    write_image,
    write_lines,
)
from peers import assert_close, from_hub, weights
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

RATE = 100
FAMILIES = ["qwen2_5_vl", "qwen3", "mistral"]


def make_job(folder, family, **saving):
    """On 3 ranks the last has only text, and in the second micro-batch nothing at all."""
    model = make_model(folder / "base", family, **saving)
    pictures = [[(70, 98)], [], [(150, 61), (20, 31)], [(56, 56)], []]
    rows = []
    for index, (sizes, length) in enumerate(zip(pictures, [9, 30, 4, 12, 21], strict=True)):
        sizes = sizes if family == "qwen2_5_vl" else []
        prompt = [index, *[259, IMAGE, 260, 7] * len(sizes), 8]
        answer = torch.randint(256, (length,)).tolist()
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
        rows[-1]["images"] = [write_image(folder / f"{h}.png", h, w) for h, w in sizes]
    write_lines(folder / "data.jsonl", rows)
    config = write_config(
        folder / "job.yaml",
        task="sft",
        model={"name": "causal_lm", "weights": "base"},
        data={"format": "jsonl", "train": "data.jsonl", "shuffle": False},
        train={"batch_size": 5, "log_every": 1, "clip_norm": None},
        optimizer={"name": "sgd", "lr": RATE},
        schedule={"name": "constant"},
    )
    return config, model, [row | {"images": [folder / x for x in row["images"]]} for row in rows]


def sft_loss(model, rows):
    each = [token_log_probs(model, x["input_ids"], x["labels"], x["images"]) for x in rows]
    return -torch.cat(each).mean()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, "{sharding: full}") for family in FAMILIES),
        ("qwen2_5_vl", "{sharding: full, micro_batch_size: 1, activation_checkpointing: true}"),
        ("qwen2_5_vl", "{sharding: none, micro_batch_size: 1}"),
        ("qwen2_5_vl", "{sharding: optimizer, activation_checkpointing: true}"),
    ],
)
def test_the_loss_and_every_gradient_on_3_ranks(tmp_path, family, settings):
    nested = "none" in settings
    config, model, rows = make_job(tmp_path, family, save_original_format=not nested)
    trainer(config, f"train={settings}", ranks=3)
    loss = sft_loss(model, rows)
    loss.backward()
    assert metrics(tmp_path / "job", "train")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_moved_by_gradients(tmp_path / "job", model, RATE)
    assert weights(tmp_path / "job").keys() == weights(tmp_path / "base").keys()


@pytest.mark.cpu_build
def test_packed_rows_stay_apart_and_long_ones_are_cut(tmp_path):
    config, model, rows = make_job(tmp_path, "qwen2_5_vl")
    settings = ["data.packing=true", "train.batch_size=3", "model.freeze=[visual]"]
    trainer(config, *settings, "data.max_length=64", ranks=2)
    model.model.visual.requires_grad_(False)
    sft_loss(model, rows).backward()
    assert len(metrics(tmp_path / "job", "train")) == 1
    assert_moved_by_gradients(tmp_path / "job", model, RATE)

    out = trainer(config, "data.max_length=16", f"output={tmp_path}/cut").out
    assert "4 training rows of" in out and "are cut" in out and "line 3, are left out" in out
    # The first image has 8 tokens, and the last 4.
    ends = {0: 9, 1: 16, 3: 13, 4: 16}
    short = [
        rows[n] | {k: rows[n][k][:end] for k in ("input_ids", "labels")} for n, end in ends.items()
    ]
    assert metrics(tmp_path / "cut", "train")[0]["loss"] == pytest.approx(
        sft_loss(model, short).item(), rel=1e-5
    )


@pytest.mark.cpu_build
def test_a_config_that_ties_a_head_of_its_own_and_one_of_transformers_4(tmp_path):
    config, model, rows = make_job(tmp_path, "qwen2_5_vl")
    path = tmp_path / "base/config.json"
    flat = json.loads(path.read_text())
    flat |= flat.pop("text_config") | {"model_type": "qwen2_5_vl", "tie_word_embeddings": True}
    rope = flat.pop("rope_parameters")
    flat |= {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    path.write_text(json.dumps(flat))
    assert "They stay apart" in trainer(config).out
    sft_loss(model, rows).backward()
    assert_moved_by_gradients(tmp_path / "job", model, RATE)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_of_peft_is_scored_trained_on_and_merged(tmp_path, family):
    config, model, rows = make_job(tmp_path, family)
    targets = ["q_proj", "gate_proj"]
    lora = peft.LoraConfig(
        r=3,
        lora_alpha=5,
        target_modules=targets,
        init_lora_weights=False,
        use_rslora=family == "qwen3",
    )
    adapted = peft.get_peft_model(load_model(tmp_path / "base"), lora)
    adapted.save_pretrained(tmp_path / "adapter")
    loss = sft_loss(adapted, rows)
    loss.backward()
    trainer("eval", config, f"data.val={tmp_path}/data.jsonl", f"output={tmp_path}/adapter")
    assert metrics(tmp_path / "adapter", "val")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)

    settings = [f"model.weights={tmp_path}/adapter", "train.sharding=full", "optimizer.lr=1"]
    trainer(config, *settings, "train.activation_checkpointing=true", ranks=3)
    torch.optim.SGD(adapted.parameters(), 1).step()
    saved = load_file(tmp_path / "job/adapter_model.safetensors")
    assert_close(saved, peft.get_peft_model_state_dict(adapted, save_embedding_layers=False), 1e-4)
    trainer("merge", f"model.weights={tmp_path}/job", f"output={tmp_path}/job", ranks=2)
    again = peft.PeftModel.from_pretrained(model, tmp_path / "job").merge_and_unload()
    assert_close(again.state_dict(), adapted.merge_and_unload().state_dict(), 1e-4)
    assert_close(load_model(tmp_path / "job/merged").state_dict(), again.state_dict())


@pytest.mark.cpu_build
def test_the_next_stage_has_the_adapter_as_its_reference(tmp_path):
    config, model, rows = make_job(tmp_path, "qwen2_5_vl")
    lora = "model.lora={rank: 2, targets: [all-linear], dropout: 0.5}"
    trainer(config, lora, "optimizer.lr=0.3", "train.epochs=2", f"data.val={tmp_path}/data.jsonl")
    first = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path / "job").eval()
    assert first.peft_config["default"].lora_dropout == 0.5
    after_one, after_two = (line["loss"] for line in metrics(tmp_path / "job", "val"))
    assert after_two == pytest.approx(sft_loss(first, rows).item(), rel=1e-5)
    # Without dropout, the second step would have the loss of the validation before it.
    assert metrics(tmp_path / "job", "train")[1]["loss"] != pytest.approx(after_one, rel=1e-4)

    pair = {
        "prompt_ids": [1, IMAGE, 2],
        "chosen_ids": [3, 4],
        "rejected_ids": [5],
        "images": ["70.png"],
    }
    write_lines(tmp_path / "pairs.jsonl", [pair])
    stage = [
        config,
        "task=dpo",
        f"model.adapter={tmp_path}/job",
        "optimizer.lr=0.1",
    ]
    stage += [f"data.{key}={tmp_path}/pairs.jsonl" for key in ("train", "val")] + [
        f"output={tmp_path}/dpo"
    ]
    trainer(*stage, ranks=2)
    trainer(*stage, "train.epochs=2")
    assert metrics(tmp_path / "dpo", "train")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    second = peft.PeftModel.from_pretrained(model, tmp_path / "dpo")

    def preference(policy):
        sides = [([1, IMAGE, 2, *ids], [-100] * 3 + ids) for ids in ([3, 4], [5])]
        chosen, rejected = (token_log_probs(policy, *x, [tmp_path / "70.png"]).sum() for x in sides)
        return (chosen - rejected).item()

    margin = 0.1 * (preference(second) - preference(first))
    assert metrics(tmp_path / "dpo", "val")[-1]["reward_margin"] == pytest.approx(margin, rel=1e-3)
    # Neither the start that is left out nor the result that is named becomes the reference.
    for named in ([], [f"model.adapter={tmp_path}/dpo", f"output={tmp_path}/named"]):
        trainer("eval", *(word for word in stage if "adapter=" not in str(word)), *named)
        line = metrics(tmp_path / ("named" if named else "dpo"), "val")[-1]
        assert line["reward_margin"] == pytest.approx(margin, rel=1e-3)
    assert (
        "has rank 2" in trainer(*stage, "model.lora.rank=4", f"output={tmp_path}/x", status=2).err
    )
    assert (
        "has an alpha of 8"
        in trainer(*stage, "model.lora.alpha=4", f"output={tmp_path}/x", status=2).err
    )
    own = [config, f"data.val={tmp_path}/data.jsonl", f"output={tmp_path}/job"]
    trainer("eval", *own, f"model.adapter={tmp_path}/dpo")
    assert metrics(tmp_path / "job", "val")[-1]["loss"] == pytest.approx(
        sft_loss(second, rows).item(), rel=1e-5
    )
    assert (
        "would replace the starting" in trainer(*own, f"model.adapter={tmp_path}/job", status=2).err
    )
    trainer(*stage, "train.epochs=3", "model.lora.merge=true")
    assert not (tmp_path / "dpo/adapter_model.safetensors").exists()
    assert (tmp_path / "dpo/step-2/adapter_model.safetensors").exists()
    path = tmp_path / "job/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"use_dora": True}))
    assert '"use_dora" is true' in trainer(*stage, status=2).err


def generated(folder):
    return [json.loads(line) for line in (folder / "generations.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("family", "ranks", "settings"),
    [
        ("qwen2_5_vl", 1, []),
        ("qwen2_5_vl", 3, ["train.sharding=full", "generate.unshard=false"]),
        ("mistral", 2, ["train.sharding=full", "generate.batch_size=2"]),
        ("qwen3", 1, ["generate.repetition_penalty=1.5"]),
    ],
)
def test_greedy_generation_equals_transformers(tmp_path, family, ranks, settings):
    config, model, rows = make_job(tmp_path, family)
    prompts = [{"prompt_ids": x["input_ids"], "images": list(map(str, x["images"]))} for x in rows]
    write_lines(tmp_path / "prompts.jsonl", prompts)
    # With many end tokens, the rows end at different times.
    ends = list(range(0, 256, 16))
    (tmp_path / "base/generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    trainer(
        "generate",
        config,
        f"data.val={tmp_path}/prompts.jsonl",
        "generate.max_new_tokens=20",
        *settings,
        ranks=ranks,
    )
    options = {
        "max_new_tokens": 20,
        "eos_token_id": ends,
        "repetition_penalty": 1.5 if family == "qwen3" else 1,
    }
    options["suppress_tokens"] = [IMAGE] if family == "qwen2_5_vl" else None
    expected = []
    for row in rows:
        inputs, _ = model_inputs(row["input_ids"], row["images"])
        length = inputs["input_ids"].size(1)
        expected.append(
            model.generate(**inputs, attention_mask=torch.ones(1, length), **options)[
                0, length:
            ].tolist()
        )
    assert [line["completion_ids"] for line in generated(tmp_path / "job")] == expected
    assert len(set(map(len, expected))) > 2


@pytest.mark.cpu_build
@pytest.mark.parametrize("options", [{"top_k": 6}, {"top_p": 0.3}, {"min_p": 0.2}])
def test_sampling_follows_transformers_distribution_on_any_ranks(tmp_path, options):
    config, model, _ = make_job(tmp_path, "mistral")
    write_lines(tmp_path / "prompts.jsonl", [{"prompt_ids": [1, 2, 3]}] * 2000)
    options |= {"temperature": 0.7, "max_new_tokens": 1}
    job = [
        "generate",
        config,
        f"data.val={tmp_path}/prompts.jsonl",
        f"generate={json.dumps(options)}",
        "train.batch_size=500",
    ]
    trainer(*job)
    drawn = generated(tmp_path / "job")
    trainer(*job, f"output={tmp_path}/two", ranks=2)
    assert generated(tmp_path / "two") == drawn
    shown = {"output_scores": True, "return_dict_in_generate": True, "do_sample": True, "top_k": 0}
    chances = model.generate(torch.tensor([[1, 2, 3]]), **shown | options).scores[0][0].softmax(0)
    counts = torch.tensor([line["completion_ids"][0] for line in drawn]).bincount(minlength=270)
    assert torch.equal(counts > 0, chances > 0) and (chances > 0).sum() > 1
    assert ((counts - 2000 * chances).abs() <= 4 * (2000 * chances).sqrt()).all()


@pytest.mark.cpu_build
def test_generate_answers_a_prompt_with_an_image(tmp_path):
    _, model, _ = make_job(tmp_path, "qwen2_5_vl")
    asked = [
        "generate.prompt=Say: #1",
        f"generate.images=[{tmp_path}/70.png]",
        "generate.max_new_tokens=9",
    ]
    out = trainer("generate", f"model.weights={tmp_path}/base", *asked, cwd=tmp_path).out
    tokenizer = make_tokenizer()
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Say: #1"}]}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    inputs, _ = model_inputs(ids, [tmp_path / "70.png"])
    said = model.generate(**inputs, max_new_tokens=9, eos_token_id=END, suppress_tokens=[IMAGE])
    text = tokenizer.decode(said[0, inputs["input_ids"].size(1) :], skip_special_tokens=True)
    assert out.endswith(text.replace("\r\n", "\n").replace("\r", "\n") + "\n") and len(text) > 3
    assert not (tmp_path / "runs").exists()


@pytest.mark.cpu_build
def test_smollm2_answers_a_padded_batch_as_in_transformers(tmp_path):
    base = from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [
        [{"role": "user", "content": text}] for text in ("Hi", "What is the capital of France?")
    ]
    write_lines(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    job = [f"model.weights={base}", f"data.val={tmp_path}/chats.jsonl", f"output={tmp_path}"]
    trainer("generate", *job, "generate.max_new_tokens=16")
    tokenizer = AutoTokenizer.from_pretrained(base, padding_side="left")
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    said = model.generate(**batch, max_new_tokens=16)[:, batch["input_ids"].size(1) :]
    texts = [line["completion"] for line in generated(tmp_path)]
    assert texts == tokenizer.batch_decode(said, skip_special_tokens=True) and "Paris" in texts[1]
