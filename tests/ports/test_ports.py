"""Ported programs against their originals, and the mistakes that a port is told of."""

import re

import pytest
import torch
from jobs import SOURCE, on_ranks, program, run
from torch import nn

PROGRAMS = ["classifier", "contrastive", "dcgan", "transfer", "wgan_gp", "word_model"]
FORMS = ["dp", "ddp"]
# On a real GPU, TF32 would round one process's sums otherwise than three's.
EXACT = {"NVIDIA_TF32_OVERRIDE": 0}


class ConvBatchNorm(nn.Sequential):
    """It is no BatchNorm, in spite of its name."""


def backbone():
    torch.manual_seed(0)
    maps = [nn.Conv2d(3, 5, 3, bias=False), nn.BatchNorm2d(5), nn.Tanh(), nn.AdaptiveAvgPool2d(1)]
    rows = [nn.Flatten(), nn.Linear(5, 6), nn.BatchNorm1d(6, eps=0.1), nn.Tanh()]
    return ConvBatchNorm(*maps, *rows)


def models_left_by(name, ranks, folder):
    folder.mkdir()
    result = run(*on_ranks(ranks), program(f"tests/ports/{name}"), cwd=folder, env=EXACT)
    assert "warning:" not in result.err
    found = [(path.stem.split("-")[0], torch.jit.load(path, "cpu")) for path in folder.iterdir()]
    return [(name, model.state_dict()) for name, model in found]


@pytest.mark.parametrize("name", PROGRAMS)
def test_three_ranks_equal_the_original(name, tmp_path):
    torch.jit.script(backbone()).save(tmp_path / "backbone.pt")
    expected = dict(models_left_by(name, 1, tmp_path / "original"))
    for form in FORMS:
        found = models_left_by(f"{name}_{form}", 3, tmp_path / form)
        assert len(found) == 3 * len(expected) > 0
        for model, tensors in found:
            torch.testing.assert_close(tensors, expected[model], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_guide_gives_the_lines_that_each_port_changes(name):
    guide = (SOURCE / "docs/porting.md").read_text()
    shown = re.search(rf"tests/ports/{name}\.cpp\).* (\d+) \| (\d+) \|$", guide, re.MULTILINE)
    source = (SOURCE / f"tests/ports/{name}.cpp").read_text()
    lines = [len(re.findall(rf"// \+({form})? ", source)) for form in FORMS]
    assert list(map(int, shown.groups())) == lines


def mistake(name, how, **options):
    return run(*on_ranks(3), program("tests/ports/mistakes"), name, how, env=EXACT, **options)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("bypassed_block", 'ran no block, such as "0".*AsBlock'),
        ("stock_loader", "feeding the same batch.*lockstep::DataParallel"),
    ],
)
def test_a_waste_is_told_once_and_the_right_loop_hears_nothing(name, said):
    (warning,) = mistake(name, "wrong").err.splitlines()
    assert re.match(f"warning: .*{said}", warning)
    assert mistake(name, "right").err == ""


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("split_after_seeding", r"loader at mistakes.cpp:\d+ has other samples on rank 1"),
        (
            "traced_in_eval",
            'traced, so batch_norm in BatchNorm2d "1" stays in eval mode.*call eval',
        ),
        ("traced_in_training", "traced, so .* stays in training mode"),
        ("workers_that_draw", "another batch on rank.*no fixed order of draws"),
    ],
)
def test_a_wrong_result_is_stopped_and_the_right_loop_hears_nothing(name, said, tmp_path):
    torch.jit.script(backbone()).save(tmp_path / "scripted.pt")
    for mode, model in (("eval", backbone().eval()), ("training", backbone())):
        torch.jit.trace(model, torch.zeros(2, 3, 6, 6)).save(tmp_path / f"{mode}.pt")
    result = mistake(name, "wrong", cwd=tmp_path, status=None)
    assert result.status != 0
    assert re.search(said, result.err)
    assert mistake(name, "right", cwd=tmp_path).err == ""


def test_ranks_without_a_seed_draw_alike_until_they_take_shares():
    draws = [line.split() for line in mistake("unseeded", "right").out.splitlines()]
    before, after = zip(*draws, strict=True)
    assert (len(set(before)), len(set(after))) == (1, 3)


def test_lbfgs_is_exact_with_the_mean_loss_and_stops_with_a_ranks_own():
    lines = [list(map(float, line.split())) for line in mistake("lbfgs", "right").out.splitlines()]
    assert lines[-1][0] < lines[0][0] / 2
    assert [found for found, _ in lines] == pytest.approx([alone for _, alone in lines], rel=1e-8)
    result = mistake("lbfgs", "wrong", status=None)
    assert result.status != 0
    assert "An LBFGS closure must return the same loss on every rank" in result.err
