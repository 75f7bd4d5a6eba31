"""Cuts the sample in configs/fashion-mnist out of the whole set: the first images of each class."""

import argparse
import collections
import gzip
import struct
from pathlib import Path

PIXELS = 28 * 28


def cut(source: Path, target: Path, split: str, per_class: int) -> None:
    images_name = f"{split}-images-idx3-ubyte.gz"
    labels_name = f"{split}-labels-idx1-ubyte.gz"
    images = gzip.decompress((source / images_name).read_bytes())[16:]
    labels = gzip.decompress((source / labels_name).read_bytes())[8:]

    seen: collections.Counter[int] = collections.Counter()
    kept = []
    for index, label in enumerate(labels):
        seen[label] += 1
        if seen[label] <= per_class:
            kept.append(index)

    pixels = b"".join(images[index * PIXELS : (index + 1) * PIXELS] for index in kept)
    files = {
        images_name: struct.pack(">4I", 0x803, len(kept), 28, 28) + pixels,
        labels_name: struct.pack(">2I", 0x801, len(kept)) + bytes(labels[index] for index in kept),
    }
    for name, contents in files.items():
        (target / name).write_bytes(gzip.compress(contents, mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder with the four Fashion-MNIST files")
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    cut(arguments.source, arguments.target, "train", 500)
    cut(arguments.source, arguments.target, "t10k", 100)


if __name__ == "__main__":
    main()
