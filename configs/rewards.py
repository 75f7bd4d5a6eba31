"""A reward for `task: grpo`, in the form that TRL's have."""

import re
from typing import Any


def accuracy(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    """1 if the last number in a completion is the row's "answer"."""
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    numbers = [re.findall(r"\d+", text)[-1:] for text in texts]
    return [float(found == [str(wanted)]) for found, wanted in zip(numbers, answer, strict=True)]
