"""What holds for the cells of a row, and for those of its messages and tool calls too."""

import json
import math
import re
from collections.abc import Container
from typing import Any

from lockstep_helper.files import BadInput

# Names of what only describes a sample: where it is from, what it is about, and how it was rated.
DESCRIPTIVE = re.compile(
    r"(?!image|img|video|audio)(.*[_ -])?"
    r"(id|idx|uid|uuid|index|hash|dataset|model|score|rating|length|timestamp|metadata)s?"
    r"|((data_)?source|subset|split|origin|url|license|author|generator|date|meta)s?"
    r"|((sub_?)?categor(y|ie)|topic|domain|tag|(task_)?type|difficulty|level|language|lang)s?"
    r"|(score|rating|num)_.*|(created|updated)(_at)?|__.*__|unnamed: \d+",
    re.IGNORECASE,
)


def present(cells: dict[str, Any]) -> dict[str, Any]:
    """Without the missing ones, which are null, or NaN if pandas wrote them."""
    return {
        name: value
        for name, value in cells.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {})


def unknown(cells: dict[str, Any], known: Container[str] = ()) -> list[str]:
    """The names of those that hold something, and that are neither known nor descriptive."""
    rest = (name for name in cells if name not in known and not DESCRIPTIVE.fullmatch(name))
    return [name for name in rest if not is_empty(cells[name])]


def parse_json(value: Any, what: str) -> Any:
    """Some sets store a list or an object as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise BadInput(f"{what} is not JSON ({error}).") from None
