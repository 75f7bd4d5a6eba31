"""What the trainer reads from the folders of transformers and PEFT, and what it saves into them."""

import dataclasses
import json
import re
import shutil
import signal

import peft
import pytest
import torch
import transformers
from jobs import TRAINER, finish, metrics, start, trainer, wait_until
from language import END, TEMPLATE, load_model, make_model, make_tokenizer, write_lines
from peers import assert_close
from transformers.modeling_rope_utils import RopeParameters

pytestmark = pytest.mark.cpu_build
IDS = [(37 * n * n + 11) % 256 for n in range(40)]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy!"}]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    write_lines(folder / "rows.jsonl", [{"input_ids": IDS, "labels": IDS}])
    write_lines(folder / "prompts.jsonl", [{"prompt_ids": IDS[:5]}])
    (folder / "job.yaml").write_text("task: sft\nmodel: {name: causal_lm}\noutput: out\n")
    return folder


def read(path):
    return json.loads(path.read_text())


def edit(path, **changes):
    path.write_text(json.dumps(read(path) | changes))


def evaluate(weights="base", **options):
    return trainer("eval", "job.yaml", f"model.weights={weights}", "data.val=rows.jsonl", **options)


def train(*settings, **options):
    return trainer("job.yaml", "model.weights=base", "data.train=rows.jsonl", *settings, **options)


def generate(*settings, **options):
    job = ["job.yaml", "model.weights=base", "data.val=prompts.jsonl"]
    return trainer("generate", *job, *settings, **options)


def answers(folder, name="generations.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def assert_scores_like(project, model, weights="base"):
    evaluate(weights)
    ids = torch.tensor([IDS])
    expected = model.eval()(ids, labels=ids, use_cache=False).loss.item()
    assert metrics(project / "out", "val")[-1]["loss"] == pytest.approx(expected, rel=1e-5)


def make_adapter(project, name="adapter", **options):
    lora = peft.LoraConfig(**{"r": 4, "init_lora_weights": False} | options)
    adapted = peft.get_peft_model(load_model(project / "base"), lora)
    adapted.save_pretrained(project / name)
    return adapted


def names_of(config_class):
    return [field.name for field in dataclasses.fields(config_class)]


def assert_all_known(path, fields, command):
    """Each of `fields`, a list of keys and an unset name, must be read, refused or harmless.

    An unset key is not looked at, so each gets a value that no reader takes. It is unset again
    once an error names it, and the rest must then pass as harmless.
    """
    whole = read(path)
    probes = {}
    for keys, name in fields:
        part = whole
        for key in keys:
            part = part.setdefault(key, {})
        if part.get(name) is None:
            part[name] = "?"
            probes.setdefault(name, []).append(part)
    while True:
        path.write_text(json.dumps(whole))
        result = command(status=None)
        if result.status == 0:
            break
        named = re.search(r'"(\w+)" (is|cannot be) "\?"', result.err)
        assert result.status == 2 and named, result.err
        for part in probes.pop(named[1]):
            del part[named[1]]
    for keys in {tuple(keys) for keys, _ in fields}:
        changed = part = json.loads(json.dumps(whole))
        for key in keys:
            part = part[key]
        part["novelty"] = 1
        path.write_text(json.dumps(changed))
        assert 'does not know "novelty"' in command(status=2).err
    path.write_text(json.dumps(whole))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen2_5_vl"])
def test_every_field_of_a_models_config_is_read_refused_or_harmless(project, family):
    config = make_model(project / "base", family).config
    parts = {(): config} | {(key,): getattr(config, key) for key in config.sub_configs}
    fields = [(keys, name) for keys, part in parts.items() for name in names_of(part)]
    text = ("text_config",) if config.sub_configs else ()
    fields += [((*text, "rope_parameters"), name) for name in RopeParameters.__annotations__]
    assert_all_known(project / "base/config.json", fields, evaluate)


def test_every_field_of_the_image_processor_is_read_refused_or_harmless(project):
    make_model(project / "base", "qwen2_5_vl")
    processor = transformers.Qwen2VLImageProcessor()
    processor.save_pretrained(project / "base")
    path = project / "base/preprocessor_config.json"
    assert_all_known(
        path, [((), name) for name in processor.valid_kwargs.__annotations__], evaluate
    )
    edit(path, resample=2)
    assert '"resample" is 2' in evaluate(status=2).err


def test_every_field_of_a_lora_config_is_read_refused_or_harmless(project):
    make_model(project / "base", "llama")
    adapted = make_adapter(project)
    path = project / "adapter/adapter_config.json"
    # A key that is false or empty is off, and so is not looked at either.
    path.write_text(json.dumps({key: value for key, value in read(path).items() if value}))
    # This one has a test of its own, which gives it real values.
    names = set(names_of(peft.LoraConfig)) - {"layers_to_transform"}
    assert_all_known(path, [((), x) for x in names], lambda **status: evaluate("adapter", **status))
    assert_scores_like(project, adapted, "adapter")


def test_every_field_of_a_generation_config_is_read_refused_or_harmless(project):
    make_model(project / "base", "llama")
    fields = [((), name) for name in transformers.GenerationConfig().to_dict()]
    edit(project / "base/generation_config.json", max_new_tokens=1, do_sample=True)
    assert_all_known(project / "base/generation_config.json", fields, generate)


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("llama", {"rope_scaling": LLAMA3}),
        ("llama", {"rope_scaling": LLAMA3, "original_max_position_embeddings": 16}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen3", {"attention_dropout": 0.1, "unsloth_version": "1", "_name_or_path": "x"}),
    ],
)
def test_an_edited_config_is_read_as_transformers_reads_it(project, family, changes):
    make_model(project / "base", family)
    edit(project / "base/config.json", **changes)
    assert_scores_like(project, load_model(project / "base"))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, '"rope_type" is "yarn"'),
        ({"is_causal": False}, '"is_causal" is false'),
        ({"attention_dropout": 0.1}, 'cannot train with "attention_dropout"'),
    ],
)
def test_training_refuses_what_the_model_lacks(project, changes, said):
    make_model(project / "base", "qwen2")
    edit(project / "base/config.json", **changes)
    assert said in train(status=2).err


def test_an_adapter_must_be_plain_lora_on_the_layers_that_it_names(project):
    make_model(project / "base", "llama")
    adapted = make_adapter(project, layers_to_transform=1)
    assert_scores_like(project, adapted, "adapter")
    path = project / "adapter/adapter_config.json"
    plain = read(path)
    for key, value in [
        *(("init_lora_weights", kind) for kind in ("pissa", "pissa_niter_4", "olora", "corda")),
        ("layers_to_transform", [0]),
        ("target_modules", ["q_proj"]),
        ("exclude_modules", ["v_proj"]),
    ]:
        path.write_text(json.dumps(plain | {key: value}))
        assert f'"{key}"' in evaluate("adapter", status=2).err


def test_an_adapter_beside_a_config_is_applied(project):
    make_model(project / "base", "llama")
    adapted = make_adapter(project)
    shutil.copy(project / "base/config.json", project / "adapter")
    assert_scores_like(project, adapted, "adapter")
    shutil.move(project / "base/model.safetensors", project / "adapter")
    assert_scores_like(project, adapted, "adapter")


def test_an_adapter_moves_with_its_project_and_takes_no_other_base(project, monkeypatch):
    model = make_model(project / "base", "llama")
    train(f"model.weights={project}/base", "model.lora.rank=2", "optimizer.lr=0.01")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        assert bytes(project) not in (project / "out" / name).read_bytes()
    moved = project.rename(project.with_name("moved"))
    monkeypatch.chdir(moved)
    expected = peft.AutoPeftModelForCausalLM.from_pretrained("out").merge_and_unload()
    model.save_pretrained(moved / "base", max_shard_size="40KB")
    (moved / "base/model.safetensors").unlink(missing_ok=True)
    trainer("merge", "model.weights=moved/out", "output=moved/out", cwd=moved.parent)
    assert_close(load_model(moved / "out/merged").state_dict(), expected.state_dict())

    model.model.layers[1].mlp.up_proj.weight.data[7, 7] += 1
    model.save_pretrained(moved / "base")
    merge = ["merge", "model.weights=out", "output=other"]
    assert "another base model" in trainer(*merge, status=2).err
    assert "another base model" in evaluate("out", status=2).err
    trainer(*merge, "model.lora.check_base=false")


def test_a_saved_folder_has_the_named_templates_and_the_pixel_limits(project):
    make_model(project / "base", "qwen2_5_vl")
    transformers.Qwen2VLImageProcessor().save_pretrained(project / "base")
    tokenizer = make_tokenizer()
    tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "TOOLS" + TEMPLATE}
    tokenizer.save_pretrained(project / "base")
    train("data.max_pixels=5000", "model.lora.rank=2", "output=first")
    train("model.weights=first", "model.lora.merge=true")
    for folder in (project / "first", project / "out"):
        saved = transformers.AutoTokenizer.from_pretrained(folder)
        assert saved.chat_template == tokenizer.chat_template
        size = transformers.Qwen2VLImageProcessor.from_pretrained(folder).size
        assert (size["shortest_edge"], size["longest_edge"]) == (56 * 56, 5000)


def test_a_tuned_base_model_stops_where_its_template_ends_a_turn(project):
    make_model(project / "base", "llama", {"eos_token_id": 256, "initializer_range": 0.02})
    tokenizer = make_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(project / "base")
    write_lines(project / "rows.jsonl", [{"messages": CHAT}])
    train("optimizer.lr=0.01", "train.max_steps=100")
    asked = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_dict=False)
    said = load_model(project / "out").generate(torch.tensor([asked]), max_new_tokens=20)
    assert said[0, len(asked) :].tolist() == [*tokenizer.encode("Ahoy!"), END]


def test_generate_takes_the_models_own_settings_unless_told_otherwise(project):
    make_model(project / "base", "llama")
    path = project / "base/generation_config.json"
    edit(path, max_new_tokens=30, repetition_penalty=3.0, _from_model_config=False)
    greedy = load_model(project / "base").generate(torch.tensor([IDS[:5]]))[0, 5:].tolist()
    generate()
    assert answers(project / "out")[0]["completion_ids"] == greedy

    edit(path, do_sample=True, temperature=2.0)
    generate("output=sampled")
    generate("output=greedy", "generate.temperature=0")
    edit(path, do_sample=False)
    generate("output=told", "generate.temperature=2", "generate.top_k=50")
    assert answers(project / "sampled") == answers(project / "told") != answers(project / "out")
    assert answers(project / "greedy") == answers(project / "out")
    edit(path, num_beams=4)
    assert '"num_beams" is 4' in generate(status=2).err


def test_a_stopped_generate_keeps_its_answers_and_goes_on(project):
    model = make_model(project / "base", "llama")
    prompts = [{"prompt_ids": [n % 256, n // 256]} for n in range(300)]
    write_lines(project / "prompts.jsonl", prompts)
    settings = ["generate={temperature: 1, max_new_tokens: 4}", "train.batch_size=7"]
    assert "7/300 prompts" in generate(*settings, "output=whole").out
    whole = answers(project / "whole")
    assert [answer["line"] for answer in whole] == list(range(1, 301))

    job = ["generate", "job.yaml", "model.weights=base", "data.val=prompts.jsonl", *settings]
    process = start(TRAINER, *job, "train.batch_size=1")
    path = project / "out/generations.jsonl"
    wait_until(lambda: path.exists() and path.read_text().count("\n") > 2)
    process.send_signal(signal.SIGKILL)
    finish(process, status=-signal.SIGKILL)
    # An answer that is made again would lose this mark. The last line is left half written.
    first, *rest = path.read_text().splitlines(keepends=True)
    path.write_text(json.dumps(json.loads(first) | {"kept": True}) + "\n" + "".join(rest)[:-9])
    assert "Resuming after" in generate(*settings, "train.micro_batch_size=2", ranks=2).out
    assert answers(project / "out") == [whole[0] | {"kept": True}, *whole[1:]]

    def assert_starts_afresh(number, *more):
        earlier = answers(project / "out")
        assert "Resuming" not in generate(*settings, "train.batch_size=300", *more).out
        assert answers(project / "out", f"generations-earlier-{number}.jsonl") == earlier
        assert len(answers(project / "out")) == 300 and answers(project / "out") != earlier

    model.lm_head.weight.data *= 2
    model.save_pretrained(project / "base")
    assert_starts_afresh(1)
    write_lines(project / "prompts.jsonl", prompts[::-1])
    assert_starts_afresh(2)
    assert_starts_afresh(3, "generate.top_k=2")
