"""Writes small, valid inputs for the fuzzer to start from."""

import shutil
import sys
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import save_file

weights, images, configs, tokens = (
    Path(sys.argv[1], name) for name in ("weights", "image", "config", "tokens")
)
for folder in (weights, images, configs, tokens):
    folder.mkdir()

torch.manual_seed(0)
state = torch.nn.Linear(2, 3).state_dict()
save_file(state, weights / "safetensors", {"note": "text"})
torch.save({"model": state, "more": [1.5, None, 2**70]}, weights / "zip")
for protocol in (2, 4):
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": False}
    torch.save({"model": state}, weights / f"legacy-{protocol}", **options)

picture = Image.radial_gradient("L").resize((40, 24)).convert("RGB")
exif = Image.Exif()
exif[0x0112] = 6
picture.save(images / "progressive.jpg", progressive=True)
picture.convert("CMYK").save(images / "cmyk.jpg")
for extension in ("jpg", "png", "webp"):
    picture.save(images / f"plain.{extension}")
    picture.save(images / f"turned.{extension}", exif=exif)

for config in (Path(__file__).parents[2] / "configs").glob("*.yaml"):
    shutil.copy(config, configs)
(configs / "anchors").write_text("x: &x {epochs: 1e1}\nmodel: {name: mlp}\ntrain:\n  <<: *x\n")
(tokens / "lines").write_text('{"input_ids": [1, 2], "labels": [-100, 2]}\n' * 2)
