"""Brings messages of any spelling into the form that chat templates take."""

import json
import re
from typing import Any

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


def parse_json(value: Any, what: str) -> Any:
    """Some sets store an object as text, which a template would encode once more."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise BadInput(f"{what} is not JSON ({error}).") from None


def read_part(part: Any) -> dict[str, Any]:
    """An image part keeps its source under "image", or None if the row's images have it."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        raise BadInput(f"a part of a message is {part!r:.40}. Give text, or an object with a type.")
    given = {key: value for key, value in part.items() if value is not None}
    kind = given.get("type", next(iter(given), None))
    if kind in ("text", "input_text", "output_text") and isinstance(given.get("text"), str):
        return {"type": "text", "text": given["text"]}
    if kind in ("image", "image_url", "input_image"):
        source = next((given[k] for k in ("image", "image_url", "url", "path") if k in given), None)
        is_wrapped = isinstance(source, dict) and "url" in source
        return {"type": "image", "image": source["url"] if is_wrapped and source else source}
    raise BadInput(f"a message has a part of the type {kind!r}. Only text and images are read.")


def read_tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadInput("a tool call has no function with a name.")
    arguments = parse_json(function.get("arguments") or {}, "a tool call's arguments")
    with_id = {"id": call["id"]} if call.get("id") else {}
    called = {"name": function["name"], "arguments": arguments}
    return with_id | {"type": "function", "function": called}


def read_message(given: Any) -> Message:
    """Its content becomes a list of parts, and an assistant's turn gets a "weight" of 0 or 1."""
    if not isinstance(given, dict):
        raise BadInput(f"a message is {given!r:.40}, and not an object with a role and a content.")
    message = {key: value for key, value in given.items() if value is not None}
    role = str(message.pop("role", None) or message.pop("from", "")).lower()
    if role not in ROLE_OF:
        raise BadInput(f'a message has the role "{role}". The roles are {", ".join(ROLES)}.')
    content = message.pop("content", message.pop("value", None))
    calls = parse_json(
        message.pop("tool_calls", None) or message.pop("function_call", []), "a call"
    )
    if role == "function_call":
        calls, content = parse_json(content, "a function call"), ""
    if calls:
        message["tool_calls"] = list(
            map(read_tool_call, calls if isinstance(calls, list) else [calls])
        )
    if content is None and not calls:
        raise BadInput(f"a message of the {role} has no content.")
    if ROLE_OF[role] == "tool" and not isinstance(content, str) and not has_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    parts = content if isinstance(content, list) else [content] if content else []

    if thought := message.get("reasoning") or message.get("thinking"):
        message.setdefault("reasoning_content", thought)
    weight = next((message.pop(key) for key in WEIGHT_KEYS if key in message), 1)
    if weight not in (0, 1):
        raise BadInput(f"a message has the weight {weight!r}. Give 0 or 1.")
    return message | {
        "role": ROLE_OF[role],
        "content": list(map(read_part, parts)),
        "weight": weight,
    }


def plain_message(message: Message) -> Message:
    """Content without images becomes one text, which is all that many templates take."""
    parts = [{k: v for k, v in part.items() if k != "image"} for part in message["content"]]
    is_text = all(part["type"] == "text" for part in parts)
    content = "".join(part["text"] for part in parts) if is_text else parts
    return {k: v for k, v in message.items() if k != "weight"} | {"content": content}


def has_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(x, dict) and "type" in x for x in content)


def read_messages(given: Any, role_of_text: str) -> list[Message]:
    """From text, one message, or a list of messages or of content parts."""
    if isinstance(given, dict):
        return [read_message(given)]
    if isinstance(given, str) or (given and has_parts(given) and "role" not in given[0]):
        return [read_message({"role": role_of_text, "content": given})]
    if not isinstance(given, list):
        raise BadInput(f"it has {given!r:.40} where text or a list of messages belongs.")
    return list(map(read_message, given))


def image_parts(messages: list[Message]) -> list[dict[str, Any]]:
    return [part for each in messages for part in each["content"] if part["type"] == "image"]


def place_images(messages: list[Message], images: list[Any]) -> None:
    """The row's images go to its empty parts, to "<image>", or before the user's first text."""
    if images and not image_parts(messages):
        for message in messages:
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
