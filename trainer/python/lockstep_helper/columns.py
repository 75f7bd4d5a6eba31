"""A row's columns, and whether those that no layout has read may be left out."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from lockstep_helper.cells import is_empty, parse_json, present, unknown
from lockstep_helper.files import BadInput
from lockstep_helper.messages import IMAGE_KEYS

# In bytes of UTF-8. A tokenizer takes some hundred bytes of memory for each.
LONGEST_TEXT = 1 << 20
CHATS = ("messages", "conversations", "conversation")
QUESTIONS = ("prompt", "question", "problem", "input")
ANSWERS = ("completion", "output", "response", "answer")
IMAGES = ("images", "image", "image_path", "image_paths")
ANY_QUESTION = (*QUESTIONS, "instruction", "context")
ANY_ANSWER = (*ANSWERS, "solution", "ground_truth")
# What only the other tasks read, by the kind of row.
OF_OTHER_TASKS = {
    "targets": ("chosen", "rejected"),
    "pair": ANY_ANSWER,
    "prompt": (*ANY_ANSWER, "chosen", "rejected", "label"),
}
WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(['"])(role|content|from|value)\1\s*:""")


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each value at any depth as text, after its key. Images are left out."""
    if isinstance(value, dict):
        for name, item in present(value).items():
            yield from leaves(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, key)
    elif not isinstance(value, bytes) and not (key in IMAGE_KEYS and str(value)[:5] == "data:"):
        yield key, str(value)


class Row:
    def __init__(self, columns: dict[str, Any], ignored: Iterable[str]) -> None:
        self.columns = {key: x for key, x in present(columns).items() if key not in ignored}
        # Those that have not been read.
        self.unused = set(self.columns)
        # Whether its strings are whole texts, which no template could be put around.
        self.is_raw = False
        self.size = 0

    def first(self, names: Iterable[str]) -> str:
        """Of those columns, the first that holds something, or else the first that is there."""
        there = [name for name in names if name in self.columns]
        return min(there, key=lambda name: is_empty(self.columns[name]), default="")

    def take(self, name: str, value: Any) -> Any:
        """Counts a column as read, and its text against the limit."""
        for _, text in leaves(value) if name in self.unused else ():
            self.size += len(text.encode(errors="replace")) or 1
            if self.size > LONGEST_TEXT:
                raise BadInput(
                    f"it has more text than the limit of {LONGEST_TEXT >> 20} MiB. Split it into "
                    "several rows."
                )
        self.unused.discard(name)
        return value

    def content(self, *names: str) -> Any:
        """A column that holds text or messages, or None. A number is its text."""
        name = self.first(names)
        value = self.take(name, self.columns.get(name))
        if isinstance(value, str) and WRITTEN_MESSAGES.match(value):
            raise BadInput(
                f'its "{name}" is a list of messages that was saved as text. Save it as a list, or '
                "if that text is meant, as the content of a message."
            )
        if isinstance(value, str | list | dict | None):
            return value
        # pandas turns 4 into 4.0 in a column that has a gap, so either may be meant.
        if type(value) is int or (type(value) is float and not value.is_integer()):
            return str(value)
        raise BadInput(
            f'its "{name}" is {value!r:.40}, which has several spellings. Save it as text.'
        )

    def text(self, *names: str) -> str:
        value = self.content(*names)
        if not isinstance(value, str) and not is_empty(value):
            raise BadInput(f'its "{self.first(names)}" is {value!r:.40}, and not text.')
        return value or ""

    def parsed(self, *names: str) -> Any:
        """A column that holds a list or an object, which some sets store as its JSON."""
        name = self.first(names)
        return self.take(name, parse_json(self.columns.get(name) or None, f'its "{name}"'))

    def images(self) -> list[Any]:
        name = self.first(IMAGES)
        self.unused.discard(name)
        given = self.columns.get(name) or []
        return given if isinstance(given, list) else [given]

    def check_unused(self, kind: str, asked: str, answered: str, for_rewards: bool) -> None:
        """Refuses a column that may hold a part of the sample, which has those two texts."""
        if kind != "prompt" and self.columns.get("label") in (False, "false", "False", "0"):
            raise BadInput(
                'its "label" marks the answer as bad. Remove such rows, or if it means something '
                "else, list it in data.ignore_columns."
            )
        harmless = [*OF_OTHER_TASKS[kind]]
        if self.first(CHATS) in self.unused:
            harmless += CHATS
        if self.columns.get("label") in (True, "true", "True", "1"):
            harmless.append("label")
        names = unknown({x: self.columns[x] for x in self.columns if x in self.unused}, harmless)
        if for_rewards:
            # A prompt of messages is complete, and TRL hands all other columns to the rewards.
            is_complete = isinstance(self.columns.get("prompt"), list)
            names = [name for name in names if name in ANY_QUESTION and not is_complete]
        if lost := [name for name in names if not self.repeats(name, asked, answered)]:
            raise BadInput(
                f"its {', '.join(f'{name!r:.40}' for name in lost[:20])} would not reach the "
                "model. Move that into the prompt or the answer, or list it in data.ignore_columns."
            )

    def repeats(self, name: str, asked: str, answered: str) -> bool:
        """Whether a column says nothing new, as when a set was mapped to messages and kept it."""
        value, both = self.columns[name], f"{asked}\n{answered}"
        if name == "text" and isinstance(value, str):
            # Such a column often has the whole sample in some other template.
            return value.strip() in both or all(x.strip() in value for x in both.splitlines())
        if not isinstance(value, str) and name not in (*ANY_QUESTION, *ANY_ANSWER, *CHATS):
            return False
        said = asked if name in ANY_QUESTION else answered if name in ANY_ANSWER else both
        return all(
            x.strip() in said for key, x in leaves(value) if key not in ("role", "from", "type")
        )
