"""GRPO against a computation of its own in PyTorch, and its rewards."""

import json
import random

import numpy as np
import pytest
import torch
from jobs import (
    TRAINER,
    checkpoints,
    finish,
    metrics,
    on_ranks,
    program,
    run,
    start_ranks,
    trainer,
    wait_until,
    write_config,
)
from language import (
    IMAGE,
    assert_moved_by_gradients,
    load_model,
    make_model,
    token_log_probs,
    write_image,
    write_lines,
)
from peers import assert_close, weights
from PIL import Image
from safetensors.torch import load_file

REWARDS = """
import asyncio, multiprocessing, os, time

loops = set()

def odds(completion_ids, bonus, **_):
    print("A reward may print.")
    rows = zip(completion_ids, bonus)
    return [None if ids[0] % 5 == 0 else more + sum(x % 2 for x in ids) for ids, more in rows]

async def short(completion_ids, images):
    if not loops:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply_async(abs, [-1]).get(60) == 1
    loops.add(asyncio.get_running_loop())
    assert len(loops) == 1
    child = multiprocessing.Process(target=stalls)
    child.start(), time.sleep(0.05), child.terminate(), child.join()
    return [None if ids[0] % 10 == 0 else 1 / len(ids) for ids in completion_ids]

def names(prompts, completions, colour, image, trainer_state, **_):
    assert prompts[0] == [{"role": "user", "content": "Colour?"}] and image[0].size == (28, 28)
    return [float(said[0]["content"][:1] == letter) for said, letter in zip(completions, colour)]

def raises(**_):
    return {}["missing"]

def stalls(**_):
    time.sleep(1000)

def moody(completion_ids, trainer_state, **_):
    if trainer_state.global_step == int(os.environ["STEPS"]):
        exec(os.environ["TROUBLE"])
    return [sum(ids) for ids in completion_ids]

def nothing(completion_ids, **_):
    return [None] * len(completion_ids)

def constant(completion_ids, **_):
    return [1] * len(completion_ids)

def miscounts(**_):
    return [1]
"""
ENDS = list(range(0, 256, 6))
RATE = 10


def make_job(folder, **grpo):
    model = make_model(folder / "base", "qwen2_5_vl")
    (folder / "base/generation_config.json").write_text(json.dumps({"eos_token_id": ENDS}))
    (folder / "base/tokenizer.json").unlink()
    rows = [
        {"prompt_ids": [1, 2, 3], "bonus": 1},
        {
            "prompt_ids": [4, 259, IMAGE, 260, 5],
            "bonus": -2,
            "images": [write_image(folder / "a.png", 60, 90)],
        },
    ]
    write_lines(folder / "data.jsonl", rows)
    (folder / "rewards.py").write_text(REWARDS)
    settings = {"rewards": ["rewards.py:odds", "rewards.py:short"], "reward_weights": [1, 3]}
    settings |= {
        "num_generations": 7,
        "max_new_tokens": 6,
        "temperature": 1.3,
        "log_completions": True,
    }
    config = write_config(
        folder / "job.yaml",
        task="grpo",
        model={"name": "causal_lm", "weights": "base"},
        data={"train": "data.jsonl"},
        grpo=settings | grpo,
        train={"batch_size": 2, "micro_batch_size": 2, "log_every": 1, "clip_norm": None},
        schedule={"name": "constant"},
        optimizer={"name": "sgd", "lr": 0.05},
    )
    return (
        config,
        model,
        [row | {"images": [folder / x for x in row.get("images", [])]} for row in rows],
    )


def completions(folder, step):
    return list(
        map(json.loads, (folder / f"completions/step-{step:08}.jsonl").read_text().splitlines())
    )


def expected_step(policy, reference, rows, drawn, options):
    """The loss, and the figures that should be logged."""
    functions = {}
    exec(REWARDS, functions)
    ids = [each["completion_ids"] for each in drawn]
    prompts = [rows[each["line"] - 1] for each in drawn]
    first = functions["odds"](ids, [row["bonus"] for row in prompts])
    rewards = np.array(
        [
            np.nan if x[0] % 10 == 0 else (a or 0) + 3 / len(x)
            for a, x in zip(first, ids, strict=True)
        ]
    )
    groups = rewards.reshape(2, 7)
    spread = {
        "group": np.nanstd(groups, 1, ddof=1, keepdims=True),
        "batch": np.nanstd(groups, ddof=1),
        "none": 1 - 1e-4,
    }
    advantages = (groups - np.nanmean(groups, 1, keepdims=True)) / (
        spread[options.get("scale_rewards", "group")] + 1e-4
    )
    terms, divergences = [], []
    for row, answer, advantage in zip(prompts, ids, np.nan_to_num(advantages).ravel(), strict=True):
        sequence = (
            row["prompt_ids"] + answer,
            [-100] * len(row["prompt_ids"]) + answer,
            row["images"],
            1.3,
        )
        now = token_log_probs(policy, *sequence)
        gap = token_log_probs(reference, *sequence).detach() - now
        ratio, kl = (now - now.detach()).exp(), gap.exp() - gap - 1
        surrogate = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        term = (
            options.get("beta", 0)
            * kl
            * (ratio if options.get("use_bias_correction_kl", True) else 1)
            - surrogate
        )
        is_masked = options.get("mask_truncated_completions") and answer[-1] not in ENDS
        terms.append(term[:0] if is_masked else term)
        divergences.append(kl)
    # The 14 completions are 5, 5 and 4 on three ranks, each in three micro-batches.
    ends = np.cumsum([0, 2, 2, 1, 2, 2, 1, 2, 1, 1])
    losses = {
        "dapo": lambda: torch.cat(terms).mean(),
        "grpo": lambda: torch.stack([x.sum() / max(len(x), 1) for x in terms]).mean(),
        "dr_grpo": lambda: torch.cat(terms).sum() / (14 * 6),
        "bnpo": lambda: torch.stack(
            [torch.cat(terms[a:b]).mean() for a, b in zip(ends, ends[1:], strict=False)]
        ).mean(),
    }
    logged = {"reward": np.nanmean(rewards), "completion_length": np.mean(list(map(len, ids)))}
    logged |= {"kl": torch.cat(divergences).mean().item()} if options.get("beta") else {}
    return losses[options.get("loss_type", "dapo")](), logged


@pytest.mark.parametrize(
    ("options", "sharding"),
    [
        ({"beta": 0.5}, "full"),
        (
            {"loss_type": "grpo", "scale_rewards": "batch", "mask_truncated_completions": True},
            "none",
        ),
        (
            {
                "loss_type": "dr_grpo",
                "scale_rewards": "none",
                "beta": 0.5,
                "use_bias_correction_kl": False,
            },
            "optimizer",
        ),
        ({"loss_type": "bnpo"}, "none"),
    ],
)
def test_a_step_with_groups_that_span_3_ranks(tmp_path, options, sharding):
    """It is the second step, so that the policy has left its reference."""
    config, reference, rows = make_job(tmp_path, **options)
    trainer(config, f"train.sharding={sharding}", ranks=3)
    policy = load_model(tmp_path / "job")
    trainer(config, f"train.sharding={sharding}", "train.epochs=2", f"optimizer.lr={RATE}", ranks=3)
    drawn = completions(tmp_path / "job", 2)
    assert len({len(each["completion_ids"]) for each in drawn}) > 2
    loss, logged = expected_step(policy, reference, rows, drawn, options)
    loss.backward()
    line = metrics(tmp_path / "job", "train")[1]
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    assert {key: line[key] for key in logged} == pytest.approx(logged, rel=1e-4)
    assert_moved_by_gradients(tmp_path / "job", policy, RATE)


@pytest.mark.cpu_build
def test_it_resumes_exactly_and_draws_alike_on_any_ranks(tmp_path):
    config, _, _ = make_job(tmp_path, beta=0.1)
    job = [config, "optimizer:={name: adamw, lr: 0.01}", "train.sharding=full"]
    job += ["model.lora={rank: 2, dropout: 0.1}"]
    trainer(*job, "train.epochs=3", f"output={tmp_path}/whole", ranks=2)
    trainer(*job, ranks=2)
    trainer(*job, "train.epochs=3", ranks=2)
    adapters = [
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("job", "whole")
    ]
    assert_close(*adapters, 0)
    assert metrics(tmp_path / "job", "train")[2]["kl"] > 0
    trainer(config, f"output={tmp_path}/alone")
    assert completions(tmp_path / "alone", 1) == completions(tmp_path / "whole", 1)


@pytest.mark.cpu_build
def test_the_defaults_are_those_of_trl(tmp_path):
    config, _, _ = make_job(tmp_path, rewards=["lengths"], reward_weights=[1])
    job = json.loads(config.read_text()) | {"train": {"max_steps": 2, "log_every": 1}}
    del job["optimizer"], job["schedule"]
    run(program("tests/own_parts"), write_config(config, **job))
    assert [line["lr"] for line in metrics(tmp_path / "job", "train")] == [1e-6, 5e-7]
    settings = json.loads((tmp_path / "job/run.json").read_text())["settings"]
    assert float(settings["train.clip_norm"]) == 1


@pytest.mark.cpu_build
def test_a_reward_that_raises_or_stalls_on_one_rank_loses_no_step(tmp_path):
    config, _, _ = make_job(tmp_path, rewards=["rewards.py:moody"], reward_weights=[1])
    job = [config, "train.max_steps=5"]

    def start(steps, trouble):
        on_rank_1 = f"if os.environ['RANK'] == '1': {trouble}"
        return start_ranks(2, TRAINER, *job, env={"STEPS": steps, "TROUBLE": on_rank_1})

    assert "ZeroDivisionError" in [finish(rank, status=1) for rank in start(2, "1 / 0")][0].err
    assert checkpoints(tmp_path / "job") == [2]
    ranks = start(3, f"open('{tmp_path}/stalled', 'w'); stalls()")
    wait_until((tmp_path / "stalled").exists)
    ranks[0].terminate()
    for rank in ranks:
        finish(rank, status=75, timeout=60)
    assert checkpoints(tmp_path / "job") == [2, 3]
    for output in ("job", "whole"):
        trainer(*job, f"output={tmp_path / output}", ranks=2, env={"STEPS": -1})
    assert_close(weights(tmp_path / "job"), weights(tmp_path / "whole"), 0)


@pytest.mark.cpu_build
@pytest.mark.parametrize(("steps", "taken"), [(2, 2), (1000, 19)])
def test_a_run_without_any_score_is_refused(tmp_path, steps, taken):
    config, _, _ = make_job(tmp_path, rewards=["rewards.py:nothing"], reward_weights=[1])
    result = trainer(config, f"train.max_steps={steps}", status=2)
    assert "no completion has got a score" in result.err
    assert len(metrics(tmp_path / "job", "train")) == taken
    assert not (tmp_path / "job/model.safetensors").exists()


@pytest.mark.cpu_build
def test_equal_scores_teach_nothing_and_a_rewards_own_imports_are_followed(tmp_path):
    config, _, _ = make_job(tmp_path, rewards=["outer.py:constant"], reward_weights=[1])
    (tmp_path / "outer.py").write_text("from rewards import constant")
    result = trainer(config)
    assert "taught the model nothing" in result.out + result.err
    assert_close(weights(tmp_path / "job"), weights(tmp_path / "base"), 0)
    (tmp_path / "rewards.py").write_text(REWARDS.replace("[1] * len", "[2] * len"))
    assert "Changed since then: grpo.rewards" in trainer(config, "train.epochs=2").out


@pytest.mark.cpu_build
@pytest.mark.parametrize(
    ("reward", "status", "said"),
    [
        ("raises", 1, "rewards.py:raises failed"),
        ("raises", 1, "KeyError: 'missing'"),
        ("stalls", 1, "rewards.py:stalls has stalled"),
        ("miscounts", 1, "None for each of the 7 completions"),
        ("absent", 2, 'rewards.py has no function "absent"'),
    ],
)
def test_a_bad_reward_is_named(tmp_path, reward, status, said):
    config, _, _ = make_job(
        tmp_path, rewards=[f"rewards.py:{reward}"], reward_weights=[1], reward_timeout_s=2
    )
    assert said in trainer(config, ranks=2, status=status).err


def test_a_reward_in_cpp_needs_no_python(tmp_path):
    config, _, _ = make_job(tmp_path, rewards=["lengths"], reward_weights=[1])
    run(
        *on_ranks(2),
        program("tests/own_parts"),
        config,
        env={"LOCKSTEP_PYTHON": tmp_path / "absent"},
    )
    for each in completions(tmp_path / "job", 1):
        assert each["reward"] == len(each["completion_ids"]) + [300, 500][each["line"] - 1]


@pytest.mark.cpu_build
def test_a_tiny_model_learns_to_name_a_pictures_colour(tmp_path):
    make_model(tmp_path / "base", "qwen2_5_vl", {"initializer_range": 0.05})
    (tmp_path / "rewards.py").write_text(REWARDS)
    colours, rows, draw = (
        {"<": (220, 30, 30), "g": (30, 220, 30), "b": (30, 30, 220)},
        [],
        random.Random(0),
    )
    for index in range(36):
        letter = list(colours)[index % 3]
        shade = tuple(value + draw.randint(-30, 30) for value in colours[letter])
        Image.new("RGB", (28, 28), shade).save(tmp_path / f"{index}.png")
        rows.append(
            {
                "prompt": [{"role": "user", "content": "Colour?"}],
                "image": f"{index}.png",
                "colour": letter,
            }
        )
    write_lines(tmp_path / "chats.jsonl", rows)
    config = write_config(
        tmp_path / "job.yaml",
        task="grpo",
        model={"name": "causal_lm", "weights": "base"},
        data={"format": "chat", "train": "chats.jsonl", "val_fraction": 0.25},
        grpo={"rewards": ["rewards.py:names"], "num_generations": 32, "max_new_tokens": 1},
        train={"batch_size": 6, "max_steps": 120, "val_every_steps": 120, "clip_norm": 1},
        optimizer={"lr": 2e-3},
        schedule={"name": "constant"},
    )
    trainer(config, ranks=2)
    assert metrics(tmp_path / "job", "train")[0]["reward"] < 0.1
    assert metrics(tmp_path / "job", "val")[0]["reward"] > 0.8
    page = (tmp_path / "job/report.html").read_text()
    assert "Completions of step 120" in page and "Colour?" in page
