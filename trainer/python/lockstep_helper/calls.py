"""Tool calls and their results, whose JSON a template wants either as text or as a value."""

import json
from dataclasses import dataclass
from typing import Any

from lockstep_helper.cells import is_empty, parse_json, present, unknown
from lockstep_helper.files import BadInput

# OpenAI's, Llama's, LangChain's and Anthropic's.
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")


@dataclass(frozen=True)
class Json:
    """A call's arguments or a tool's result, which the row has as text or as a value."""

    given: Any
    value: Any

    @property
    def text(self) -> str:
        is_text = isinstance(self.given, str)
        return self.given if is_text else json.dumps(self.value, ensure_ascii=False)


def read_result(given: Any) -> Json | None:
    """None if it is text, and does not spell an object or a list."""
    if not isinstance(given, str):
        return Json(given, given)
    try:
        value = json.loads(given)
    except ValueError:
        return None
    return Json(given, value) if isinstance(value, dict | list) else None


def read_call(given: Any) -> dict[str, Any]:
    call = present(given) if isinstance(given, dict) else {}
    function = parse_json(call.pop("function", {}), "a tool call's function")
    if isinstance(function, dict):
        call = present(function) | call
    if not isinstance(call.get("name"), str):
        raise BadInput("a tool call has no function with a name.")
    key = next((key for key in ARGUMENT_KEYS if not is_empty(call.get(key))), "")
    written = call.pop(key, {})
    arguments = Json(written, parse_json(written, "a tool call's arguments"))
    if not isinstance(arguments.value, dict):
        raise BadInput(f"a tool call's arguments are {written!r:.40}. Give an object.")
    if rest := unknown(call, ("name", "type")):
        raise BadInput(f'a tool call has {rest[0]!r:.40}, which is not read. Use only "arguments".')
    with_id = {"id": call["id"]} if call.get("id") else {}
    return with_id | {
        "type": "function",
        "function": {"name": call["name"], "arguments": arguments},
    }


def read_calls(given: Any) -> list[dict[str, Any]]:
    calls = parse_json(given, "a tool call")
    return list(map(read_call, calls if isinstance(calls, list) else [calls]))
