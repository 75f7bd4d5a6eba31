"""Runs a model's chat template, and finds out what it takes and what it leaves out."""

import json
import re
from pathlib import Path
from typing import Any

from lockstep_helper.calls import Json
from lockstep_helper.cells import unknown
from lockstep_helper.files import BadInput
from lockstep_helper.messages import MESSAGE_KEYS, Message, plain_message
from lockstep_helper.turns import shared_length

ADVICE = "Remove that, or name another template in data.chat_template."
# The template is tried on chats with these values, for which its text is then searched.
PROBE, PROBE_KEY = "918273645", "lockstepkey"
PROBES = {dict: {PROBE_KEY: PROBE}, list: [{PROBE_KEY: PROBE}], int: int(PROBE)}
QUESTION = {"role": "user", "content": PROBE}
MARKER = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


def calling(arguments: Any) -> list[Message]:
    # Mistral's template wants ids of nine letters.
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "f", "arguments": arguments},
    }
    return [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]


def find_elsewhere(piece: str, text: str, place: int) -> int:
    """A template may quote what a tool has answered, and may move the system's text."""
    forms = [json.dumps(piece, ensure_ascii=escapes)[1:-1] for escapes in (False, True)]
    places = (text.find(form, start) for start in (place, 0) for form in (*forms, piece))
    return next((at for at in places if at >= 0), -1)


class Template:
    """A model's template, with one row's tools and its variables, such as enable_thinking."""

    def __init__(self, tokenizer: Any, folder: str, source: str | None) -> None:
        self.tokenizer = tokenizer
        # A model for images may keep its template with its processor.
        of_processor = Path(folder, "chat_template.json")
        if source is None and of_processor.exists():
            source = json.loads(of_processor.read_bytes())["chat_template"]
        self.source = source
        self.exists = bool(source or tokenizer.chat_template)
        self.tools: Any = None
        self.variables: dict[str, Any] = {}
        self.probed: dict[str, str] = {}

    def render(self, messages: list[Message], asks: bool = False, with_tools: bool = True) -> str:
        """The messages are as `shaped` gives them."""
        import jinja2

        if not self.exists:
            raise BadInput("the model has no chat template. Name a file in data.chat_template.")
        options = self.variables | {
            "chat_template": self.source,
            "add_generation_prompt": asks,
            "tokenize": False,
        }
        try:
            return self.tokenizer.apply_chat_template(
                messages, self.tools if with_tools else None, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadInput(f"the model's chat template refuses it: {error}") from None

    def probe(self, messages: list[Message], asks: bool = False) -> str:
        """The text of a made-up chat, which is empty if the template refuses that."""
        key = repr((messages, asks, bool(self.tools), self.variables))
        if key not in self.probed:
            try:
                self.probed[key] = self.render(messages, asks)
            except BadInput:
                self.probed[key] = ""
        return self.probed[key]

    def opening(self) -> str:
        """What it adds to ask for the assistant's turn."""
        asking = self.probe([QUESTION], asks=True)
        return asking[shared_length(self.probe([QUESTION]), asking) :]

    def closing(self) -> str:
        """What it writes after the assistant's last turn."""
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": PROBE}]
        return self.probe(chat).partition(PROBE)[2]

    def has_written(self, prompt: str) -> bool:
        """Whether this template has been applied to a prompt already."""
        start = self.tokenizer.bos_token or ""
        before, _, after = self.probe([QUESTION], asks=True).partition(PROBE)
        markers = (start, *MARKER.findall(before))
        if not prompt.lstrip().startswith(tuple(filter(None, markers))):
            return False
        if after.strip() not in prompt:
            raise BadInput(
                "its prompt starts as the chat template does, but asks for no answer in that way. "
                "Set data.raw_strings to take it as it is, or make it the content of a message."
            )
        return True

    def form_of(self, given: Json, is_result: bool) -> Any:
        """As the row has it, unless the template would encode that twice or print it as Python."""
        sample = PROBES.get(type(given.value), PROBES[int])

        def text_with(value: Any) -> str:
            if not is_result:
                return self.probe(calling(value))
            result = {"role": "tool", "name": "f", "tool_call_id": "abcdefghi", "content": value}
            return self.probe([*calling(self.form_of(Json({}, {}), is_result=False)), result])

        of_text, of_value = text_with(json.dumps(sample)), text_with(sample)
        takes_text = json.dumps(sample) in of_text
        if PROBE in of_value and f"'{PROBE_KEY}'" not in of_value:
            # A template that writes the two differently has its own notation for a value.
            keeps_text = takes_text and (is_result or of_text == of_value)
            return given.given if keeps_text else given.value
        if not takes_text and not is_result and given.value:
            raise BadInput(f"the model's chat template leaves out its tool calls. {ADVICE}")
        return given.text if takes_text or is_result else given.value

    def shaped(self, messages: list[Message]) -> list[Message]:
        """As the template takes them. A key that neither it nor lockstep reads is refused."""
        names = {name for message in messages for name in unknown(message, MESSAGE_KEYS)}
        for name in sorted(names) if self.exists else ():
            source = self.tokenizer.get_chat_template(self.source, self.tools)
            if not re.search(rf"""[.'"]{re.escape(name)}\b""", source):
                raise BadInput(
                    f"a message has {name!r:.40}, which the model's chat template does not read. "
                    "Remove that, or list it in data.ignore_columns."
                )
        return [plain_message(message, self.form_of) for message in messages]

    def check_nothing_is_lost(self, text: str, messages: list[Message], asks: bool) -> None:
        if self.tools and self.render(messages, asks, with_tools=False) == text:
            raise BadInput(f"the model's chat template leaves out its tools. {ADVICE}")
        place = 0
        for message in messages:
            role, content = message["role"], message["content"]
            if isinstance(content, str):
                said = [content]
            else:
                said = [] if role == "tool" else [x["text"] for x in content if "text" in x]
            if role == "assistant" and said:
                said[-1] = said[-1].rpartition("</think>")[2]
            for piece in map(str.strip, said):
                if (at := text.find(piece, place)) < 0:
                    at = find_elsewhere(piece, text, place)
                if at < 0:
                    raise BadInput(
                        f"the model's chat template leaves out the {role}'s text. {ADVICE}"
                    )
                place = at
