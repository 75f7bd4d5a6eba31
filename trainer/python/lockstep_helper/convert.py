"""Turns rows of text into the rows of token ids that the trainer reads."""

import base64
import binascii
import hashlib
import json
import sys
import time
from pathlib import Path
from typing import Any

from lockstep_helper.files import BadInput, read_rows
from lockstep_helper.layouts import CHAT_COLUMNS, Row, Side, as_chat, read_sides
from lockstep_helper.messages import Message, image_parts, plain_message
from lockstep_helper.template import IGNORED, Template, load_tokenizer, shared_length

Encoded = tuple[list[int], list[int]]


class Converter:
    def __init__(
        self,
        tokenizer: str,
        kind: str,
        folder: str = ".",
        takes_images: bool = False,
        raw_strings: bool = False,
        template: str | None = None,
    ) -> None:
        """`kind` is targets, pair or prompt. Images that lie inside the data go into `folder`."""
        self.template = Template(tokenizer, template)
        self.kind, self.folder = kind, Path(folder)
        self.takes_images, self.raw_strings = takes_images, raw_strings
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
            path.write_bytes(image)
            return str(path)
        if not isinstance(image, str) or image.startswith(("http://", "https://")):
            raise BadInput(
                f"it has the image {image!r:.80}. Download it, and give the file's path."
            )
        return image.removeprefix("file://")

    def encode(self, row: Row, side: Side) -> tuple[Encoded, list[str]]:
        given = row.take("images", "image", "image_path", "image_paths") or []
        images = given if isinstance(given, list) else [given]
        system, tools = row.text("system", "system_prompt"), row.listed("tools", "functions")
        if isinstance(side.prompt, str) and not isinstance(side.answer, list):
            is_raw = row.is_raw or self.raw_strings or not self.template.exists
            if is_raw or self.template.has_markup(side.prompt):
                if system or tools or images:
                    raise BadInput("plain text has no place for a system message, tools or images.")
                return self.template.encode_text(side.prompt, side.answer), []
            self.template.notes.add(
                "its prompts are strings, and are read as a user's turn. Set data.raw_strings to "
                "leave the chat template out."
            )
        messages, first_target = as_chat(side, system, images)
        self.messages = messages
        self.template.variables = row.take("chat_template_kwargs") or {}
        if self.takes_images and any(
            "<image>" in x.get("text", "") for m in messages for x in m["content"]
        ):
            raise BadInput('it has "<image>" but no image for it. List the paths in "images".')
        paths = [self.image_path(part["image"]) for part in image_parts(messages)]
        if paths and not self.takes_images:
            raise BadInput("it has images, and this model reads only text. Use Qwen2.5-VL.")
        tools = [tools] if isinstance(tools, dict) else tools
        asks = self.kind == "prompt"
        return self.template.encode_chat(
            messages, tools or None, None if asks else first_target
        ), paths

    def convert(self, given: Any) -> dict[str, Any]:
        columns = {"messages": given} if isinstance(given, list) else given
        if not isinstance(columns, dict):
            raise BadInput(f"it is {given!r:.40}, and not an object.")
        row = Row(columns)
        sides, images = zip(*(self.encode(row, x) for x in read_sides(row, self.kind)), strict=True)
        result: dict[str, Any] = {"images": images[0]} if images[0] else {}
        if self.kind == "prompt":
            # Rewards get the row as it came, with paths in place of its images.
            pictured = {key: images[0] for key in ("image", "images") if columns.get(key)}
            if "prompt" not in row.columns and row.columns.keys() & CHAT_COLUMNS:
                pictured["prompt"] = list(map(plain_message, self.messages))
            # JSON has no NaN, which is how pandas marks a missing value.
            kept = json.loads(
                json.dumps(columns | pictured, default=str), parse_constant=lambda _: None
            )
            return result | {"prompt_ids": sides[0][0], "_columns": kept}
        self.unused |= row.unused
        if row.columns.get("label") is False:
            raise BadInput('its "label" marks the answer as bad. Remove such rows.')
        if any(set(labels[1:]) <= {IGNORED} for _, labels in sides):
            raise BadInput("it has nothing to learn from. Give the assistant a turn of weight 1.")
        if self.kind == "pair":
            return result | as_pair(*sides)
        return result | {"input_ids": sides[0][0], "labels": sides[0][1]}

    def summary(self) -> dict[str, Any]:
        notes = sorted(self.template.notes)
        if self.unused:
            notes.append(f"these columns are not read: {', '.join(sorted(self.unused)):.300}.")
        return {"notes": notes, "end_tokens": self.template.end_tokens}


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


def write_ids(converter: Converter, source: Path, target: Path, with_lines: bool = True) -> None:
    """The file appears whole or not at all."""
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
                print(json.dumps(ids | ({"_line": line} if with_lines else {})), file=output)
                if time.monotonic() >= next_word:
                    print(f"Tokenizing {source}: row {count}", file=sys.stderr, flush=True)
                    next_word = time.monotonic() + 5
        if count == 0:
            raise BadInput(f"{source}: it holds no samples.")
        partial.rename(target)
    finally:
        partial.unlink(missing_ok=True)


def tokenize_file(source: str, **settings: Any) -> dict[str, Any]:
    converter = Converter(**settings)
    write_ids(converter, Path(source), converter.folder / "ids.jsonl")
    return converter.summary()


def tokenize_row(row: Any, **settings: Any) -> dict[str, Any]:
    converter = Converter(**settings)
    return {"ids": converter.convert(row)} | converter.summary()


def decode(tokenizer: str, rows: list[list[int]], keeps_special: bool) -> list[str]:
    loaded = load_tokenizer(tokenizer)
    return [loaded.decode(ids, skip_special_tokens=not keeps_special) for ids in rows]
