"""Reads the rows of a data file, each with its place in that file."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# With its images and the columns that are not read.
LONGEST_ROW = 64 << 20
# JSON's whitespace, and the byte order mark that concatenated files have before a row.
BLANK = " \t\r\n\ufeff"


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


class JsonText:
    """A position in a file of JSON, of which little more than one row is in memory.

    `json.load` would hold a whole array in memory, and would not tell the line of each row.
    """

    def __init__(self, file: io.TextIOBase) -> None:
        self.file, self.text, self.at = file, "", 0
        self.line = 1
        self.decoder = json.JSONDecoder()

    def read_more(self) -> bool:
        held = len(self.text) - self.at
        if held > LONGEST_ROW:
            raise BadInput(f"it is longer than the limit of {LONGEST_ROW >> 20} MiB. Split it.")
        more = self.file.read(min(max(3 * held, 1 << 16), LONGEST_ROW + 1 - held))
        self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def skip(self, length: int) -> None:
        # Bytes that could not be decoded are lone surrogates here, which raise UnicodeError.
        self.line += self.text[self.at : self.at + length].encode().count(b"\n")
        self.at += length

    def next_letter(self) -> str:
        """Moves to the next letter that is not blank. It is empty at the end of the file."""
        while self.at < len(self.text) or self.read_more():
            if self.text[self.at] not in BLANK:
                return self.text[self.at]
            self.skip(1)
        return ""

    def next_value(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # No word or escape is this long, so an earlier fault is not for want of text.
                may_go_on = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if not (may_go_on and self.read_more()):
                    raise BadInput(f"it is not JSON ({error.msg}).") from None
            except (ValueError, RecursionError) as error:
                raise BadInput(f"it is not JSON ({error}).") from None
            else:
                self.skip(end - self.at)
                return value

    def next_letter_in_array(self) -> str:
        if letter := self.next_letter():
            return letter
        raise BadInput("the array has no end, so the file was cut short.")

    def elements(self) -> Iterator[tuple[int, Any]]:
        """The elements of the array that starts here, each with its line."""
        self.skip(1)
        while self.next_letter_in_array() != "]":
            yield self.line, self.next_value()
            if (letter := self.next_letter_in_array()) == ",":
                self.skip(1)
            elif letter != "]":
                raise BadInput("the array lacks a comma before this. Put one between its elements.")
        self.skip(1)

    def rows(self) -> Iterator[tuple[int, Any]]:
        """An array that starts with a message is one row, and any other is a list of rows."""
        while letter := self.next_letter():
            line = self.line
            if letter == ",":
                raise BadInput(
                    "a comma follows the row before this, but they are in no array. Remove such "
                    "commas, or put [ and ] around all rows."
                )
            if letter != "[":
                yield line, self.next_value()
                continue
            elements = self.elements()
            for place, first in elements:
                if isinstance(first, dict) and is_message(first):
                    yield line, [first, *(message for _, message in elements)]
                else:
                    yield place, first
                    yield from elements


def is_message(value: dict[str, Any]) -> bool:
    return bool(value.keys() & {"role", "from"} and value.keys() & {"content", "value"})


def json_rows(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """One value after another, on lines of their own or not, and perhaps inside an array."""
    place = 0
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        text = JsonText(file)
        try:
            for line, row in text.rows():
                place = max(line, place + 1)
                yield place, row
        except UnicodeError:
            advice = "it is not UTF-8. Save the file in that encoding."
            raise BadInput(f"{path}:{max(text.line, place + 1)}: {advice}") from None
        except BadInput as fault:
            raise BadInput(f"{path}:{max(text.line, place + 1)}: {fault}") from None


def read_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """The place is a line. In Parquet, or where all rows are on one line, it counts the rows."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
        is_parquet = start == b"PAR1"
        yield from (
            parquet_rows(path) if is_parquet else json_rows(path, json.detect_encoding(start))
        )
    except OSError as error:
        raise BadInput(f"{path}: it cannot be read: {error.strerror}.") from None
