"""Brings messages of any spelling into the form that chat templates take."""

import re
from collections.abc import Callable
from typing import Any

from lockstep_helper.calls import Json, read_calls, read_result
from lockstep_helper.cells import is_empty, present, unknown
from lockstep_helper.files import BadInput

Message = dict[str, Any]

ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
ROLE_OF = {alias: role for role, aliases in ROLES.items() for alias in aliases}
# Each of these says whether an assistant's turn is a target.
WEIGHT_KEYS = ("weight", "loss", "train")
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
# Those that are read here, or that only say who spoke. Any other is the template's to read.
MESSAGE_KEYS = ("role", "content", "tool_calls", "weight", "name", *THOUGHT_KEYS)
IMAGE_KEYS = ("image", "image_url", "url", "path")
TEXT_TYPES = ("text", "input_text", "output_text")
IMAGE_TYPES = ("image", "image_url", "input_image")


def pop_first(cells: dict[str, Any], *names: str) -> Any:
    """Of several spellings, the first that is there. Others stay, and are refused later."""
    return cells.pop(next((name for name in names if name in cells), ""), None)


def read_part(part: Any) -> dict[str, Any]:
    """An image part keeps its source under "image", or None if the row's images have it."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        raise BadInput(f"a part of a message is {part!r:.40}. Give text, or an object with a type.")
    given = present(part)
    kind = given.pop("type", next(iter(given), None))
    if kind in TEXT_TYPES and isinstance(given.get("text"), str):
        result = {"type": "text", "text": given.pop("text")}
    elif kind in IMAGE_TYPES:
        source = pop_first(given, *IMAGE_KEYS)
        is_wrapped = isinstance(source, dict) and "url" in source
        result = {"type": "image", "image": source["url"] if is_wrapped else source}
    else:
        raise BadInput(f"a message has a part of the type {kind!r}. Only text and images are read.")
    # These two only tell a hosted model how to bill.
    if rest := unknown(given, ("detail", "cache_control")):
        raise BadInput(f"a part of a message has {rest[0]!r:.40}, which is not read. Remove that.")
    return result


def read_content(content: Any, role: str) -> list[dict[str, Any]]:
    """A tool's result that is JSON has that under "json", beside its text."""
    if role == "tool" and not has_parts(content) and (result := read_result(content)):
        return [{"type": "text", "text": result.text, "json": result}]
    parts = content if isinstance(content, list) else [] if content in (None, "") else [content]
    return list(map(read_part, parts))


def read_message(given: Any) -> Message:
    """Its content becomes a list of parts, and an assistant's turn gets a "weight" of 0 or 1."""
    if not isinstance(given, dict):
        raise BadInput(f"a message is {given!r:.40}, and not an object with a role and a content.")
    message = present(given)
    role = str(pop_first(message, "role", "from") or "").lower()
    if role not in ROLE_OF:
        raise BadInput(f'a message has the role "{role}". The roles are {", ".join(ROLES)}.')
    content = pop_first(message, "content", "value")
    message = {key: value for key, value in message.items() if not is_empty(value)}
    if role == "function_call" and content:
        message["function_call"], content = content, ""
    if "tool_calls" in message and "function_call" in message:
        raise BadInput('a message has both "tool_calls" and a "function_call". Keep one.')
    if calls := read_calls(pop_first(message, "tool_calls", "function_call") or []):
        message["tool_calls"] = calls
    if content is None and not calls:
        raise BadInput(f"a message of the {role} has no content.")

    thoughts = [message[key] for key in THOUGHT_KEYS if key in message]
    if any(not isinstance(thought, str) or thought != thoughts[0] for thought in thoughts):
        raise BadInput('a message\'s reasoning is not one text. Give it in "reasoning_content".')
    if thoughts:
        message["reasoning_content"] = thoughts[0]
    weights = [message.pop(key) for key in WEIGHT_KEYS if key in message] or [1]
    if any(weight not in (0, 1) or weight != weights[0] for weight in weights):
        raise BadInput(f"a message has the weight {' and '.join(map(repr, weights))}. Give 0 or 1.")
    role = ROLE_OF[role]
    return message | {"role": role, "content": read_content(content, role), "weight": weights[0]}


def plain_message(
    message: Message, form_of: Callable[[Json, bool], Any] = lambda each, _: each.given
) -> Message:
    """Content without images becomes one text, which is all that many templates take.

    `form_of` chooses between the text and the value of JSON, and is told whether that is a result.
    """
    plain = {key: value for key, value in message.items() if key != "weight"}
    parts = [{k: v for k, v in part.items() if k != "image"} for part in message["content"]]
    is_text = all(part["type"] == "text" for part in parts)
    plain["content"] = "".join(part["text"] for part in parts) if is_text else parts
    if parts and "json" in parts[0]:
        plain["content"] = form_of(parts[0]["json"], True)
    if "tool_calls" in message:
        plain["tool_calls"] = list(map(dict, message["tool_calls"]))
    for call in plain.get("tool_calls", ()):
        function = call["function"]
        call["function"] = function | {"arguments": form_of(function["arguments"], False)}
    return plain


def has_parts(content: Any) -> bool:
    """Whether it is a list of typed parts, and not of messages or of a tool's records."""
    kinds = (*TEXT_TYPES, *IMAGE_TYPES)
    return (
        isinstance(content, list)
        and all(isinstance(x, dict) and "type" in x and "role" not in x for x in content)
        and any(x["type"] in kinds for x in content)
    )


def read_messages(given: Any, role_of_text: str) -> list[Message]:
    """From text, one message, or a list of messages or of content parts."""
    if isinstance(given, dict):
        return [read_message(given)]
    if isinstance(given, str) or has_parts(given):
        return [read_message({"role": role_of_text, "content": given})]
    if not isinstance(given, list):
        raise BadInput(f"it has {given!r:.40} where text or a list of messages belongs.")
    return list(map(read_message, given))


def image_parts(messages: list[Message]) -> list[dict[str, Any]]:
    return [part for each in messages for part in each["content"] if part["type"] == "image"]


def place_images(messages: list[Message], images: list[Any]) -> None:
    """The row's images go to its empty parts, to "<image>", or before the user's first text."""
    if images and not image_parts(messages):
        for message in (each for each in messages if each["role"] != "tool"):
            texts = (x for part in message["content"] for x in re.split("(<image>)", part["text"]))
            message["content"] = [
                read_part({"type": "image"} if x == "<image>" else x) for x in texts if x
            ]
    if images and not image_parts(messages):
        first = next((each for each in messages if each["role"] == "user"), messages[0])
        first["content"][:0] = [read_part({"type": "image"}) for _ in images]
    parts = image_parts(messages)
    empty = [part for part in parts if part["image"] is None]
    # Some sets list the images both in the messages and beside them.
    if len(empty) != len(images) and (empty or len(parts) != len(images)):
        raise BadInput(
            f"it has {len(images)} images, but its messages have places for {len(empty)}."
        )
    for part, image in zip(empty, images, strict=False):
        part["image"] = image
