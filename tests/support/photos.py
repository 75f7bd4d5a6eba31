"""Real photographs, from those that scikit-image ships."""

import skimage.data
from PIL import Image


def photo(name):
    return Image.fromarray(getattr(skimage.data, name)()).convert("RGB")


def photo_folder(root, classes, per_class, offset=0):
    """Crops of one photograph for each class. `classes` maps a class to its photograph."""
    for label, name in classes.items():
        (root / label).mkdir(parents=True)
        image = photo(name)
        for index in range(per_class):
            left = 9 * index + offset
            image.crop((left, index, left + 280, 250 + index)).save(root / label / f"{index}.jpg")
    return root
