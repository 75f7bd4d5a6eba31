"""Writes small, valid inputs for the fuzzer to start from."""

import sys
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import save_file

weights, images, configs, tokens, tables = (
    Path(sys.argv[1], name) for name in ("weights", "image", "config", "tokens", "table")
)
for folder in (weights, images, configs, tokens, tables):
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

for mode in ("1", "P", "RGB", "RGBA"):
    picture.convert(mode).save(images / f"{mode}.bmp")
    picture.convert(mode).save(images / f"{mode}.tif", compression="packbits")
for mode in ("I;16", "F", "CMYK"):
    picture.convert("L").convert(mode).save(images / f"{mode}.tif")

(configs / "anchors").write_text("x: &x {epochs: 1e1}\nmodel: {freeze: [a]}\ntrain:\n  <<: *x\n")
(configs / "maps").write_text('optimizer:\n  lr_scales: {"fc.*": 10}\n  betas: [0.9, 0.99]\n')
(tables / "quoted").write_text('file;label\r\na.png;"x ""y""\nz"\r\n', "utf-16")
(tables / "plain").write_text("sep=,\nfile,label\na.png,x\n")
(tokens / "lines").write_text('{"input_ids": [1, 2], "labels": [-100, 2]}\n' * 2)
