"""Loads a model's tokenizer once."""

import os
import sys
from typing import Any

from lockstep_helper.files import BadInput

# By folder, each with the version of its files.
LOADED: dict[str, tuple[int | None, Any]] = {}


def load_tokenizer(folder: str, version: int | None = None) -> Any:
    """It is loaded again if the caller names another version of its files."""
    if folder in LOADED and version in (None, LOADED[folder][0]):
        return LOADED[folder][1]
    # transformers would spend seconds on importing PyTorch, which a tokenizer does not need.
    hides_torch = "torch" not in sys.modules
    if hides_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    try:
        LOADED[folder] = version, AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError, KeyError) as error:
        raise BadInput(f"{folder}: transformers cannot load its tokenizer: {error}") from None
    finally:
        if hides_torch:
            del sys.modules["torch"]
    return LOADED[folder][1]


def decode(tokenizer: str, rows: list[list[int]], keeps_special: bool) -> list[str]:
    loaded = load_tokenizer(tokenizer)
    return [loaded.decode(ids, skip_special_tokens=not keeps_special) for ids in rows]
