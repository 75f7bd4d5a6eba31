"""A step of VM-UNet, the loader of images with masks, and the memory for a vast scene."""

import json
import shutil
import sys
import time
from pathlib import Path

import inputs
from measure import HERE, Rounds, Setup, number, ours, peer, run, table, times
from steps import RANKS, step_row

CONFIGS = HERE.parent / "configs"


def vm_unet(setup: Setup) -> str:
    job = ["vm-unet", inputs.classifier(setup.scratch, "vm-unet", 1, RANKS), 1]
    sides = {"ours": ours(RANKS, "bench-step", *job), "peer": peer(RANKS, "step", *job)}
    if setup.compiles and shutil.which("g++"):
        sides["peer_compiled"] = [*sides["peer"], "compile"]
    row = step_row(setup, "VM-UNet, 128²", Rounds(setup.rounds, False, **sides), "peer")
    del setup.ratios["VM-UNet, 128²"]
    return table([row])


def masked_photographs(folder: Path) -> Path:
    """JPEGs of ADE20K's usual size, 683 by 512 pixels, and masks of a few dozen regions."""
    import numpy as np
    import skimage.data
    from PIL import Image

    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    for index in range(32):
        photo = getattr(skimage.data, ("astronaut", "chelsea", "coffee", "rocket")[index % 4])()
        Image.fromarray(photo[index:]).resize((683, 512)).save(
            folder / f"images/{index}.jpg", quality=90
        )
        hills = np.random.default_rng(index).uniform(1, 9, (4, 5)).astype(np.float32)
        labels = np.array(Image.fromarray(hills).resize((683, 512))).clip(1, 9).astype(np.uint8)
        Image.fromarray(labels).save(folder / f"masks/{index}.png")
    return folder


def crops(setup: Setup) -> str:
    folder = masked_photographs(setup.scratch / "masked")
    paths = [f"data.train={folder}", "data.images=images/*", "data.masks=masks/*"]
    rows = []
    for recipe in ("ade20k-upernet", "isic-vm-unet"):
        r = Rounds(
            setup.rounds,
            ours=["bench-dataset", CONFIGS / f"{recipe}.yaml", *paths, "data.min_max=false"],
            peer=[sys.executable, HERE / "peer.py", "crops", folder, recipe],
        )
        rows.append(
            {
                "recipe": recipe,
                "lockstep, crops/s": r.show("ours", "per_second"),
                "torchvision": r.show("peer", "per_second"),
                "ratio": times(r.median("ours", "per_second") / r.median("peer", "per_second")),
            }
        )
    return table(rows)


def scene(setup: Setup) -> str:
    import numpy as np
    from PIL import Image

    job = [CONFIGS / "shapes.yaml", f"output={setup.scratch}/shapes"]
    began = time.perf_counter()
    run(ours(2, "trainer", *job))
    trained = time.perf_counter() - began
    last = json.loads((setup.scratch / "shapes/metrics.jsonl").read_text().splitlines()[-1])
    tile = np.array(Image.open(CONFIGS / "shapes/val/images/00.jpg"))
    vast = setup.scratch / "vast.png"
    Image.fromarray(np.tile(tile, (105, 105, 1))[:10_000, :10_000]).save(vast, compress_level=1)
    began = time.perf_counter()
    windows = [f"data.val={vast}", "data.image_size=256", "segment.window_overlap=0.125"]
    peak = run(["trainer", "predict", *job, *windows], watch_memory=True)["pss_mib"]
    return (
        f"`configs/shapes.yaml` reaches an mIoU of {last['miou']:.3f} in {trained:.0f} s. With its "
        f"model, one rank predicts a scene of 10,000² pixels through windows of 256² in "
        f"{time.perf_counter() - began:.0f} s, with a peak PSS of {number(peak)} MiB.\n"
    )
