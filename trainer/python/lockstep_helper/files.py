"""Reads the rows of a data file, each with its place in that file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


class BadInput(Exception):
    """The user's file is at fault, and the text says how to mend it."""


def without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def parquet_rows(path: Path) -> Iterator[tuple[int, Any]]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(256)
        yield from enumerate((without_nulls(r) for batch in batches for r in batch.to_pylist()), 1)
    except (OSError, pyarrow.ArrowException) as error:
        raise BadInput(f"{path}: it is a damaged Parquet file ({error}).") from None


def json_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """One object after another, on lines of their own or not, and perhaps inside one array."""
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: it is not UTF-8. Save the file in that encoding.") from None
    del raw
    in_array = re.match(r'\s*\[(?=\s*[{\[\]"])', text)
    # Lines that are each a list of messages start with a bracket too.
    if in_array and re.match(r"[^\n]*\]\s*\n\s*\[", text):
        in_array = None
    end = in_array.end() if in_array else 0
    line, counted, place = 1, 0, 0
    decoder = json.JSONDecoder()
    while (start := BETWEEN_ROWS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        if in_array and text[start] == "]":
            in_array, end = None, start + 1
            continue
        place = max(line, place + 1)
        try:
            row, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}:{place}: it is not JSON ({error}).") from None
        yield place, row
    if in_array:
        raise BadInput(f"{path}:{line}: the array has no end, so the file was cut short.")


def read_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """The place is a line. In Parquet, or where all rows are on one line, it counts the rows."""
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    return parquet_rows(path) if is_parquet else json_rows(path)
