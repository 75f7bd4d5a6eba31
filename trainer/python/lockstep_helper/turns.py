"""Finds where the assistant's turns lie in the text that a chat template has written.

A turn is what changes if it is replaced. The text of a shorter chat would not tell, since a
template may write a turn differently once another follows. Replacing one turn at a time would cost
the square of the turns. So each message gets a numbered mark, which shows where it lies in any
rendering, and many turns are replaced at once and compared between their neighbours' marks.
"""

import os
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from lockstep_helper.files import BadInput
from lockstep_helper.messages import Message

# These are plain letters, which no template escapes or treats specially.
MARK, STAND_IN = "lockstepmark{}x", "lockstepturn{}x"
EITHER = re.compile(r"(lockstep(?:mark|turn)\d+x)")
CLOSING_TAG = re.compile(r"</\w+>\Z")

Span = tuple[int, int]


def shared_length(first: Any, second: Any) -> int:
    is_prefix = second[: len(first)] == first
    return len(first if is_prefix else os.path.commonprefix([first, second]))


def with_mark(text: str, mark: str) -> str:
    """It stays inside the white space and the tags at the end, for which templates look."""
    if not text.rpartition("</think>")[2].strip():
        return text
    end = len(text.rstrip())
    tag = CLOSING_TAG.search(text, max(end - 40, 0), end)
    at = tag.start() if tag else end
    return text[:at] + mark + text[at:]


class Turns:
    def __init__(
        self, messages: list[Message], text: str, render: Callable[[list[Message]], str]
    ) -> None:
        """The messages are as the template takes them, and `render` has made `text` of them."""
        self.messages, self.text, self.render = messages, text, render
        self.indices = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
        # Where in the text each mark would be.
        self.places: dict[str, int] = {}
        self.shows_calls = True
        if len(self.indices) > 1 or any("tool_calls" in each for each in messages):
            self.set_marks()

    def set_marks(self) -> None:
        marked = [dict(message) for message in self.messages]
        of_calls: list[str] = []
        for index, message in enumerate(marked):
            content, mark = message["content"], MARK.format(index)
            if isinstance(content, str):
                message["content"] = with_mark(content, mark)
            elif message["role"] != "tool" and "text" in content[-1]:
                last = content[-1] | {"text": with_mark(content[-1]["text"], mark)}
                message["content"] = [*content[:-1], last]
            if "tool_calls" in message:
                message["tool_calls"] = list(map(dict, message["tool_calls"]))
            for call in message.get("tool_calls", ()):
                of_calls.append(MARK.format(len(marked) + len(of_calls)))
                function = call["function"]
                call["function"] = function | {"name": function["name"] + of_calls[-1]}
        try:
            pieces = EITHER.split(self.render(marked))
        except BadInput:
            return
        counts = Counter(pieces[1::2])
        self.shows_calls = all(mark in counts for mark in of_calls)
        # A template that the marks disturb has its turns replaced one at a time.
        if "".join(pieces[::2]) != self.text:
            return
        self.messages, place = marked, 0
        for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
            place += len(piece)
            if counts[mark] == 1:
                self.places[mark] = place

    def spans(self, opening: str, end_of_text: str) -> dict[int, Span]:
        """By the index of the message. `opening` is what the template adds to ask for a turn."""
        found: dict[int, tuple[int, int, int]] = {}
        stride = 1 if self.places else len(self.indices)
        while rest := [index for index in self.indices if index not in found]:
            for first in range(min(stride, len(rest))):
                found |= self.compare(rest[first::stride], end_of_text)
            if stride >= len(rest) and len(found) < len(self.indices):
                raise BadInput(
                    "the assistant's turns cannot be found in what the model's chat template "
                    "writes. Name another template in data.chat_template."
                )
            # Turns that had no mark between them are further apart in the next round.
            stride *= 2
        spans, end = {}, 0
        for index in self.indices:
            floor, start, _ = found[index]
            # What follows the opening is the model's to write, such as an empty thought.
            opened = self.text.rfind(opening, max(floor, end), start)
            end = found[index][2]
            spans[index] = (start if opened < 0 else opened + len(opening), end)
        return spans

    def replaced(self, indices: set[int], keeps_calls: bool) -> str:
        messages = []
        for index, message in enumerate(self.messages):
            if index in indices:
                messages.append({"role": "assistant", "content": STAND_IN.format(index)})
            if index not in indices:
                messages.append(message)
            elif keeps_calls and "tool_calls" in message:
                messages += [{"role": "user", "content": "?"}, message]
        return self.render(messages)

    def compare(self, indices: list[int], end_of_text: str) -> dict[int, tuple[int, int, int]]:
        """For those turns that lie between marks: the mark before, their start and their end."""
        try:
            other, keeps_calls = self.replaced(set(indices), keeps_calls=False), False
        except BadInput:
            # Mistral's template wants a call before each result.
            other, keeps_calls = self.replaced(set(indices), keeps_calls=True), True
        stand_ins = {STAND_IN.format(index): index for index in indices}
        # A stand-in or a mark lies before each text, and after the last.
        names, texts = ["start"], [""]
        for at, piece in enumerate(EITHER.split(other)):
            if at % 2 == 0:
                texts[-1] += piece
            elif piece in stand_ins or piece in self.places:
                names.append(piece)
                texts.append("")
        names.append("end")
        places = self.places | {"start": 0, "end": len(self.text)}

        found = {}
        for at, name in enumerate(names):
            if name not in stand_ins or names[at - 1] not in places:
                continue
            index, floor = stand_ins[name], places[names[at - 1]]
            before, after = texts[at - 1], texts[at]
            start = floor + shared_length(before, self.text[floor : floor + len(before)])
            if keeps_calls and "tool_calls" in self.messages[index]:
                if (end := self.text.find(end_of_text, start)) > start:
                    found[index] = floor, start, end
            elif (ceiling := places.get(names[at + 1])) is not None:
                tail = self.text[max(ceiling - len(after), start) : ceiling]
                end = ceiling - shared_length(after[::-1], tail[::-1])
                found[index] = floor, start, max(start, end)
        return found
