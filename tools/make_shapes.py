"""Draws the images and masks of configs/shapes.yaml into a folder."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE = 96


def draw_scene(random: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    """Discs are warm, triangles are cool, and boxes have any colour but are striped."""
    corners = random.uniform(70, 180, (2, 2, 1)) + random.uniform(-15, 15, (2, 2, 3))
    pixels = np.array(Image.fromarray(corners.astype(np.uint8)).resize((SIDE, SIDE)), float)
    mask: np.ndarray = np.zeros((SIDE, SIDE), np.uint8)
    for label in random.permutation([1, 2, 3, random.integers(1, 4)]):
        x, y = random.uniform(12, SIDE - 12, 2)
        radius = random.uniform(11, 20)
        shape = Image.new("1", (SIDE, SIDE))
        corners_of = {1: 32, 2: 4, 3: 3}
        ImageDraw.Draw(shape).regular_polygon(
            (x, y, radius), corners_of[label], random.uniform(0, 90), 1
        )
        base = {1: (200, 100, 60), 2: random.uniform(90, 170, 3), 3: (60, 130, 200)}[label]
        paint = np.ones((SIDE, SIDE, 1)) * (base + random.uniform(-35, 35, 3))
        if label == 2:
            paint += np.where(np.arange(SIDE) % 4 < 2, 45, -45)[:, None, None]
        inside = np.array(shape)
        pixels[inside], mask[inside] = paint[inside], label
    pixels += random.normal(0, 6, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), Image.fromarray(mask)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    random = np.random.default_rng(0)
    for split, count in [("train", 32), ("val", 8)]:
        for kind in ("images", "masks"):
            (folder / split / kind).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image, mask = draw_scene(random)
            image.save(folder / split / f"images/{index:02}.jpg", quality=85)
            mask.save(folder / split / f"masks/{index:02}.png", optimize=True)


if __name__ == "__main__":
    main()
