"""Tells a row's layout from its columns, and reads it as chats or as plain text."""

import copy
import os
from dataclasses import dataclass, field
from typing import Any

from lockstep_helper.files import BadInput
from lockstep_helper.messages import Message, parse_json, place_images, read_messages

CHAT_COLUMNS = ("messages", "conversations", "conversation")
NOT_READ = ("video", "videos", "audio", "audios")
LAYOUTS = {
    "targets": "messages, conversations, instruction and output, prompt and completion, or text",
    "pair": "chosen and rejected, with or without a prompt",
    "prompt": "prompt, messages, conversations or instruction",
}


@dataclass
class Side:
    """What the model is given, and then what it is to say. Both are messages, or both are text."""

    prompt: list[Message] | str
    # None if the model is to generate it.
    answer: list[Message] | str | None


@dataclass
class Row:
    columns: dict[str, Any]
    # Those that have not been read.
    unused: set[str] = field(init=False)
    # Whether its strings are whole texts, which no template could be put around.
    is_raw: bool = False

    def __post_init__(self) -> None:
        self.columns = {key: value for key, value in self.columns.items() if value is not None}
        self.unused = set(self.columns)

    def take(self, *names: str) -> Any:
        """The first of those columns that the row has, or None."""
        name = next((name for name in names if name in self.columns), "")
        self.unused.discard(name)
        return self.columns.get(name)

    def text(self, *names: str) -> str:
        value = self.take(*names)
        if isinstance(value, bool) or not isinstance(value, str | int | float | None):
            raise BadInput(f'its "{names[0]}" is {value!r:.40}, and not text.')
        return "" if value is None else str(value)

    def listed(self, *names: str) -> Any:
        """A column that holds a list, which some sets store as its JSON."""
        value = self.take(*names)
        return parse_json(value or None, f'its "{names[0]}"')


def alpaca_prompt(row: Row) -> list[Message]:
    turns = []
    for pair in row.listed("history") or []:
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadInput('its "history" is not a list of pairs of a question and its answer.')
        turns += read_messages(pair[0], "user") + read_messages(pair[1], "assistant")
    asked = [row.text(name) for name in ("instruction", "input", "context")]
    return turns + read_messages("\n\n".join(filter(None, asked)), "user")


def is_alpaca(row: Row) -> bool:
    """A set that was mapped to messages keeps its old columns."""
    return "instruction" in row.columns and not isinstance(row.columns.get("prompt"), list)


def read_prompt(row: Row) -> list[Message] | str | None:
    if is_alpaca(row):
        return alpaca_prompt(row)
    given = row.take("prompt", "question", "problem", "input")
    more = [row.text(name) for name in ("input", "context") if name in row.unused]
    if any(more) and not isinstance(given, str):
        raise BadInput('it has "input" or "context", but no text that they could follow.')
    if any(more):
        return "\n\n".join(filter(None, [given, *more]))
    return given if given is None or isinstance(given, str) else read_messages(given, "user")


def read_chat(row: Row) -> list[Message] | None:
    given = row.listed(*CHAT_COLUMNS)
    return None if given is None else read_messages(given, "user")


def joined(prompt: list[Message] | str, answer: Any) -> Side:
    if isinstance(prompt, str) and isinstance(answer, str):
        return Side(prompt, answer)
    before = read_messages(prompt, "user") if isinstance(prompt, str) else copy.deepcopy(prompt)
    return Side(before, read_messages(answer, "assistant"))


def without_last_answer(chat: list[Message]) -> list[Message]:
    return chat[:-1] if chat and chat[-1]["role"] == "assistant" else chat


def read_targets(row: Row) -> list[Side] | None:
    chat = read_chat(row)
    if chat is not None and without_last_answer(chat) is chat and "completion" in row.columns:
        return [joined(chat, row.take("completion"))]
    if chat is not None:
        return [Side([], chat)]
    if "chosen" in row.columns:
        raise BadInput("it is a preference row. Use task: dpo, or keep only the chosen answer.")
    answers = ("completion", "output", "response", "answer")
    if any(name in row.columns for name in answers) and (prompt := read_prompt(row)) is not None:
        is_listed = isinstance(row.take(*answers), list | dict)
        answer = row.take(*answers) if is_listed else row.text(*answers)
        if is_alpaca(row):
            return [Side([], [*alpaca_prompt(row), *read_messages(answer, "assistant")])]
        return [joined(prompt, answer)]
    row.is_raw = True
    return [Side("", row.text("text"))] if "text" in row.columns else None


def read_pair(row: Row) -> list[Side] | None:
    answers = [row.take("chosen"), row.take("rejected")]
    if None in answers:
        return None
    if all(isinstance(answer, list) and answer for answer in answers):
        chats = [read_messages(answer, "assistant") for answer in answers]
        # Whole chats have their prompt in them, whatever else the row has.
        if chats[0][0]["role"] != "assistant":
            given = row.take("prompt")
            row.take(*CHAT_COLUMNS)
            prompt_turns = read_messages(given, "user") if isinstance(given, list) else []
            if chats[0][: len(prompt_turns)] != prompt_turns:
                raise BadInput('its answers are whole chats, but do not start with its "prompt".')
            same = [a == b for a, b in zip(chats[0][:-1], chats[1][:-1], strict=False)]
            shared = [*same, False].index(False)
            return [Side(chat[:shared], chat[shared:]) for chat in chats]
    chat = read_chat(row)
    prompt = read_prompt(row) if chat is None else without_last_answer(chat)
    if prompt is not None:
        return [joined(prompt, answer) for answer in answers]
    if not all(isinstance(answer, str) for answer in answers):
        return None
    # Two whole texts part at the last space that they share.
    shared = max(os.path.commonprefix(answers).rfind(" "), 0)
    row.is_raw = True
    return [Side(answer[:shared], answer[shared:]) for answer in answers]


def read_question(row: Row) -> list[Side] | None:
    # The other columns of such a row are for the rewards.
    if isinstance(row.columns.get("prompt"), list):
        return [Side(read_messages(row.take("prompt"), "user"), None)]
    if "prompt" in row.columns:
        row.columns.pop("instruction", None)
    chat = None if "prompt" in row.columns else read_chat(row)
    prompt = read_prompt(row) if chat is None else without_last_answer(chat)
    if prompt is None and "text" in row.columns:
        prompt, row.is_raw = row.text("text"), True
    return None if prompt is None else [Side(prompt, None)]


def read_sides(row: Row, kind: str) -> list[Side]:
    for name in NOT_READ:
        if row.columns.get(name):
            raise BadInput(f'it has "{name}", and only text and still images are read.')
    sides = {"targets": read_targets, "pair": read_pair, "prompt": read_question}[kind](row)
    if sides is None:
        names = ", ".join(row.columns) or "no columns"
        raise BadInput(f"it has {names:.200}. This task reads rows of {LAYOUTS[kind]}.")
    return sides


def as_chat(side: Side, system: str, images: list[Any]) -> tuple[list[Message], int]:
    """All its messages, and how many of them are the prompt."""
    prompt = read_messages(side.prompt, "user") if isinstance(side.prompt, str) else side.prompt
    if isinstance(side.answer, str):
        answer = read_messages(side.answer, "assistant")
    else:
        answer = side.answer or []
    messages = prompt + answer
    if not messages:
        raise BadInput("it has no messages.")
    first = read_messages(system, "system")
    if system and messages[0]["role"] != "system":
        messages = first + messages
    elif system and messages[0]["content"] != first[0]["content"]:
        raise BadInput('it has a system message, and another in the column "system". Keep one.')
    place_images(messages, images)
    return messages, len(messages) - len(answer)
