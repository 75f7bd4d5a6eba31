"""Tells a row's layout from its columns, and reads it as chats or as plain text."""

import copy
import os
from dataclasses import dataclass
from typing import Any

from lockstep_helper.columns import ANSWERS, CHATS, QUESTIONS, Row
from lockstep_helper.files import BadInput
from lockstep_helper.messages import Message, place_images, read_messages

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

    def texts(self) -> tuple[str, str]:
        """All that the assistant says, after all that the others do."""
        said: tuple[list[str], list[str]] = [], []
        for turns, is_answer in ((self.prompt, False), (self.answer or [], True)):
            if isinstance(turns, str):
                said[is_answer].append(turns)
                continue
            for turn in turns:
                text = "".join(part.get("text", "") for part in turn["content"])
                said[turn["role"] == "assistant"].append(text)
        return "\n".join(said[0]), "\n".join(said[1])


def alpaca_prompt(row: Row) -> list[Message]:
    turns = []
    for pair in row.parsed("history") or []:
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadInput('its "history" is not a list of pairs of a question and its answer.')
        turns += read_messages(pair[0], "user") + read_messages(pair[1], "assistant")
    asked = [row.text(name) for name in ("instruction", "input", "context")]
    return turns + read_messages("\n\n".join(filter(None, asked)), "user")


def is_alpaca(row: Row) -> bool:
    """A set that was mapped to messages keeps its old columns."""
    is_asked = row.first(("instruction", *QUESTIONS)) in ("instruction", "input")
    has_messages = isinstance(row.columns.get("prompt"), list)
    return "instruction" in row.columns and is_asked and not has_messages


def read_prompt(row: Row) -> list[Message] | str | None:
    return alpaca_prompt(row) if is_alpaca(row) else read_plain_prompt(row)


def read_plain_prompt(row: Row) -> list[Message] | str | None:
    given = row.content(*QUESTIONS)
    if not isinstance(given, str):
        return None if given is None else read_messages(given, "user")
    more = [row.text(name) for name in ("input", "context") if name in row.unused]
    return "\n\n".join(filter(None, [given, *more]))


def read_chat(row: Row) -> list[Message] | None:
    given = row.parsed(*CHATS)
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
        return [joined(chat, row.content("completion"))]
    if chat is not None:
        return [Side([], chat)]
    if row.first(ANSWERS) and (prompt := read_prompt(row)) is not None:
        answer = row.content(*ANSWERS)
        if is_alpaca(row):
            return [Side([], [*alpaca_prompt(row), *read_messages(answer, "assistant")])]
        return [joined(prompt, answer)]
    if "chosen" in row.columns:
        raise BadInput("it is a preference row. Use task: dpo, or keep only the chosen answer.")
    row.is_raw = True
    return [Side("", row.text("text"))] if "text" in row.columns else None


def read_pair(row: Row) -> list[Side] | None:
    answers = [row.content("chosen"), row.content("rejected")]
    if None in answers:
        return None
    if all(isinstance(answer, list) and answer for answer in answers):
        chats = [read_messages(answer, "assistant") for answer in answers]
        # Whole chats have their prompt in them, whatever else the row has.
        if chats[0][0]["role"] != "assistant":
            is_listed = isinstance(row.columns.get("prompt"), list)
            prompt_turns = read_messages(row.content("prompt"), "user") if is_listed else []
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
    has_prompt = bool(row.columns.get("prompt"))
    chat = None if has_prompt else read_chat(row)
    read = read_plain_prompt if has_prompt else read_prompt
    prompt = read(row) if chat is None else without_last_answer(chat)
    if chat is None and isinstance(prompt, list) and without_last_answer(prompt) is not prompt:
        raise BadInput(
            "its prompt ends with the assistant's turn, which could be an answer or the start of "
            'one. Remove that turn, or name the column "messages" to have it dropped.'
        )
    if prompt is None and "text" in row.columns:
        prompt, row.is_raw = row.text("text"), True
    return None if prompt is None else [Side(prompt, None)]


def read_sides(row: Row, kind: str) -> list[Side]:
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
