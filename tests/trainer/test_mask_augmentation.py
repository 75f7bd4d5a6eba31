"""What a segmenter is given in training, against Pillow and PyTorch."""

import numpy as np
import pytest
import torch
from jobs import (
    on_ranks,
    program,
    run,
)
from safetensors.torch import load_file
from scenes import make_job, normalised, save, stored
from torch.nn import functional as F
from torchvision.transforms import functional as T

pytestmark = pytest.mark.cpu_build


def crops(folder, config, *settings, ranks=1):
    """What a model is given in training, by step and rank."""
    seen = folder / "seen"
    seen.mkdir(exist_ok=True)
    for old in [*seen.iterdir()]:
        old.unlink()
    output = folder / f"run-{len(list(folder.iterdir()))}"
    model = f"model:={{name: witness, num_classes: 3, folder: {seen}}}"
    run(
        *on_ranks(ranks),
        program("tests/own_parts"),
        config,
        model,
        "data.val=null",
        f"output={output}",
        *settings,
    )
    return [load_file(path) for path in sorted(seen.iterdir())]


@pytest.mark.parametrize("rotation", [0, 180])
def test_augmentation_moves_images_and_masks_together(tmp_path, rotation):
    """A pixel's brightest channel is its class, and the logits' gradient shows its label."""
    config, _, scenes = make_job(tmp_path, images=["A/*", "B/*"], mean=0, std=1, resize="none")
    for name, (_, labels) in scenes.items():
        for date, bright in [("A", 250), ("B", 120)]:
            save(tmp_path / f"set/{date}/{name}.png", stored(labels % 3, bright * np.eye(3)))
        save(tmp_path / f"set/masks/{name}.png", labels % 3)
    settings = ["data.scale=[0.5, 2]", "data.horizontal_flip=true", "data.vertical_flip=true"]
    settings += [f"data.rotation={rotation}", "train.epochs=6", "train.batch_size=5"]
    steps = crops(tmp_path, config, *settings)
    inputs, slopes = (torch.cat([step[key] for step in steps]) for key in ("input", "gradient"))
    labels, outside = slopes.argmin(1), (slopes == 0).all(1)
    assert torch.equal(outside, (inputs == 0).all(1)) and 0.05 < outside.float().mean() < 0.6
    torch.testing.assert_close(inputs[:, :3] / 250, inputs[:, 3:] / 120, atol=1e-4, rtol=0)
    is_pure = inputs[:, :3].amax(1) > 0.97
    assert is_pure.float().mean() > 0.3 and torch.equal(
        labels[is_pure], inputs[:, :3].argmax(1)[is_pure]
    )
    assert len({crop.numpy().tobytes() for crop in inputs}) == 30

    others = crops(tmp_path, config, *settings, "data.workers=3", ranks=2)
    assert torch.equal(torch.cat([step["input"] for step in others]), inputs)
    jittered = crops(tmp_path, config, *settings, "data.color_jitter=true", "train.epochs=1")
    assert not torch.allclose(
        jittered[0]["input"][:, :3] / 250, jittered[0]["input"][:, 3:] / 120, atol=1e-4
    )


def test_without_augmentation_it_stretches_as_pillow_does(tmp_path):
    config, _, scenes = make_job(tmp_path, shuffle=False, image_size=[24, 40])
    seen = crops(tmp_path, config)[0]
    for row, (pixels, labels) in enumerate(list(scenes.values())[:4]):
        assert (
            seen["input"][row] - normalised(pixels, (24, 40))[0]
        ).abs().max() < 1.01 / 255 / 0.224
        found = torch.where((seen["gradient"][row] == 0).all(0), 3, seen["gradient"][row].argmin(0))
        assert torch.equal(
            found,
            F.interpolate(torch.tensor(labels)[None, None], (24, 40), mode="nearest-exact")[
                0, 0
            ].long(),
        )
    ranged = crops(tmp_path, config, "data={min_max: true, mean: 0, std: 1, image_size: [40, 56]}")
    first = T.to_tensor(scenes["n0"][0])
    torch.testing.assert_close(
        ranged[0]["input"][0], (first - first.min()) / (first.max() - first.min())
    )


def test_colour_jitter_leaves_floats_their_range(tmp_path):
    config, _, scenes = make_job(
        tmp_path, image="images/{}.tif", color_jitter=True, mean=0, std=1, check_range=False
    )
    for name, (pixels, _) in scenes.items():
        save(tmp_path / f"set/images/{name}.tif", pixels.astype(np.float32) + 1000)
    seen = crops(tmp_path, config)[0]["input"]
    assert seen.min() > 400 and seen.max() < 2100 and seen.mean((1, 2, 3)).std() > 50
