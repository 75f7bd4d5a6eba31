"""Writes pairs/: smooth pictures, each with a noisy copy."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

root = Path(sys.argv[1] if len(sys.argv) > 1 else "pairs")
random = np.random.default_rng(0)
for split, count in (("train", 61), ("val", 9)):
    for index in range(count):
        coarse = Image.fromarray(random.integers(0, 256, (4, 4, 3), dtype=np.uint8))
        target = np.array(coarse.resize((48, 40), Image.Resampling.BICUBIC))
        noisy = (target + random.normal(0, 25, target.shape)).clip(0, 255).astype(np.uint8)
        for name, pixels in (("input", noisy), ("target", target)):
            (root / split / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / split / name / f"{index}.png")
