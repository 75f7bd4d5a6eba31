"""Turns rows of text into the rows of token ids that the trainer reads."""

import base64
import binascii
import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lockstep_helper.columns import CHATS, Row
from lockstep_helper.encoder import IGNORED, Encoded, Encoder
from lockstep_helper.files import BadInput, read_rows
from lockstep_helper.layouts import Side, as_chat, read_sides
from lockstep_helper.messages import Message, image_parts, plain_message
from lockstep_helper.template import Template
from lockstep_helper.tokenizer import load_tokenizer
from lockstep_helper.turns import shared_length


class Converter:
    def __init__(
        self,
        tokenizer: str,
        kind: str,
        folder: str = ".",
        takes_images: bool = False,
        raw_strings: bool = False,
        template: str | None = None,
        ignore_columns: Sequence[str] = (),
        for_rewards: bool = False,
        version: int | None = None,
    ) -> None:
        """`kind` is targets, pair or prompt. Images that lie inside the data go into `folder`."""
        self.template = Template(load_tokenizer(tokenizer, version), tokenizer, template)
        self.encoder = Encoder(self.template)
        self.kind, self.folder = kind, Path(folder)
        self.takes_images, self.raw_strings = takes_images, raw_strings
        self.ignored, self.for_rewards = ignore_columns, for_rewards
        self.unused: set[str] = set()
        # Those of the latest row.
        self.messages: list[Message] = []

    def image_path(self, image: Any) -> str:
        if isinstance(image, dict):
            image = image.get("bytes") or image.get("path")
        if isinstance(image, str) and image.startswith("data:"):
            try:
                image = base64.b64decode(image.partition(",")[2])
            except binascii.Error:
                raise BadInput("an image's data URL is not base64.") from None
        if isinstance(image, bytes):
            path = self.folder / hashlib.sha256(image).hexdigest()[:24]
            # Another job may be reading the file, while this one mends the cache.
            partial = path.with_suffix(".part")
            partial.write_bytes(image)
            partial.rename(path)
            return str(path)
        if not isinstance(image, str) or image.startswith(("http://", "https://")):
            raise BadInput(
                f"it has the image {image!r:.80}. Download it, and give the file's path."
            )
        return image.removeprefix("file://")

    def encode(self, row: Row, side: Side) -> tuple[Encoded, list[str]]:
        images, system = row.images(), row.text("system", "system_prompt")
        tools = row.parsed("tools", "functions") or None
        self.template.tools = [tools] if isinstance(tools, dict) else tools
        self.template.variables = row.parsed("chat_template_kwargs") or {}
        if isinstance(side.prompt, str) and not isinstance(side.answer, list):
            is_raw = row.is_raw or self.raw_strings or not self.template.exists
            if is_raw or self.template.has_written(side.prompt):
                if system or tools or images:
                    raise BadInput("plain text has no place for a system message, tools or images.")
                return self.encoder.encode_text(side.prompt, side.answer), []
            self.encoder.notes.add(
                "its prompts are strings, and are read as a user's turn. Set data.raw_strings to "
                "leave the chat template out."
            )
        messages, first_target = as_chat(side, system, images)
        for message in messages:
            for name in set(self.ignored) & message.keys() - {"role", "content", "weight"}:
                del message[name]
        self.messages = messages
        if self.takes_images and any(
            "<image>" in x.get("text", "") for m in messages for x in m["content"]
        ):
            raise BadInput('it has "<image>" but no image for it. List the paths in "images".')
        paths = [self.image_path(part["image"]) for part in image_parts(messages)]
        if paths and not self.takes_images:
            raise BadInput("it has images, and this model reads only text. Use Qwen2.5-VL.")
        asks = self.kind == "prompt"
        return self.encoder.encode_chat(messages, None if asks else first_target), paths

    def convert(self, given: Any) -> dict[str, Any]:
        columns = {"messages": given} if isinstance(given, list) else given
        if not isinstance(columns, dict):
            raise BadInput(f"it is {given!r:.40}, and not an object.")
        row = Row(columns, self.ignored)
        read = read_sides(row, self.kind)
        asked, answered = map("\n".join, zip(*map(Side.texts, read), strict=True))
        sides, images = zip(*(self.encode(row, side) for side in read), strict=True)
        row.check_unused(self.kind, asked, answered, self.for_rewards)
        result: dict[str, Any] = {"images": images[0]} if images[0] else {}
        if self.kind == "prompt":
            # Rewards get the row as it came, with paths in place of its images.
            pictured = {key: images[0] for key in ("image", "images") if row.columns.get(key)}
            if "prompt" not in row.columns and row.columns.keys() & CHATS:
                pictured["prompt"] = list(map(plain_message, self.messages))
            # JSON has no NaN, which is how pandas marks a missing value.
            kept = json.loads(
                json.dumps(columns | pictured, default=str), parse_constant=lambda _: None
            )
            return result | {"prompt_ids": sides[0][0], "_columns": kept}
        self.unused |= row.unused
        if any(set(labels[1:]) <= {IGNORED} for _, labels in sides):
            raise BadInput("it has nothing to learn from. Give the assistant a turn of weight 1.")
        if self.kind == "pair":
            return result | as_pair(*sides)
        return result | {"input_ids": sides[0][0], "labels": sides[0][1]}

    def summary(self) -> dict[str, Any]:
        notes = sorted(self.encoder.notes)
        if self.unused:
            notes.append(f"these columns are not read: {', '.join(sorted(self.unused)):.300}.")
        return {"notes": notes, "end_tokens": self.encoder.end_tokens()}


def as_pair(chosen: Encoded, rejected: Encoded) -> dict[str, list[int]]:
    targets = [
        [at for at, x in enumerate(labels) if x != IGNORED] for _, labels in (chosen, rejected)
    ]
    shared = min(shared_length(chosen[0], rejected[0]), targets[0][0], targets[1][0])
    if shared == 0:
        raise BadInput("its two answers have no prompt in common.")
    result = {"prompt_ids": chosen[0][:shared]}
    for name, (ids, labels), places in zip(
        ("chosen", "rejected"), (chosen, rejected), targets, strict=True
    ):
        answer = slice(shared, places[-1] + 1)
        result[f"{name}_ids"] = ids[answer]
        if IGNORED in labels[answer]:
            result[f"{name}_labels"] = labels[answer]
    return result


def write_ids(
    converter: Converter, source: Path, target: Path, emit: Callable[[str], None] | None = None
) -> None:
    """The file appears whole or not at all. `emit` also gets each line, with its `_line`."""
    count, next_word = 0, time.monotonic()
    partial = target.with_name(target.name + ".part")
    try:
        with partial.open("w") as output:
            for count, (line, row) in enumerate(read_rows(source), 1):
                try:
                    ids = converter.convert(row)
                except BadInput as fault:
                    raise BadInput(f"{source}:{line}: {fault}") from None
                except (AttributeError, KeyError, TypeError, RecursionError) as error:
                    raise BadInput(
                        f"{source}:{line}: it cannot be read as a chat ({error})."
                    ) from None
                text = json.dumps(ids | ({"_line": line} if emit else {}), separators=(",", ":"))
                print(text, file=output)
                if emit:
                    emit(text)
                if time.monotonic() >= next_word:
                    print(f"Tokenizing {str(source)!r}: row {count}", file=sys.stderr, flush=True)
                    next_word = time.monotonic() + 5
            output.flush()
            os.fsync(output.fileno())
        if count == 0:
            raise BadInput(f"{source}: it holds no samples.")
        partial.rename(target)
    finally:
        partial.unlink(missing_ok=True)


def tokenize_file(emit: Callable[[str], None], source: str, **settings: Any) -> dict[str, Any]:
    os.umask(0o077)
    converter = Converter(**settings)
    try:
        write_ids(converter, Path(source), converter.folder / "ids.jsonl", emit)
    except OSError as error:
        return {"cannot_write": error.strerror}
    return converter.summary()


def tokenize_row(row: Any, **settings: Any) -> dict[str, Any]:
    converter = Converter(**settings)
    return {"ids": converter.convert(row)} | converter.summary()
