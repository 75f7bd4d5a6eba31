"""Runs a model's tokenizer and chat template, and finds the targets among the tokens."""

import copy
import functools
import itertools
import json
import os
import sys
from pathlib import Path
from typing import Any

from lockstep_helper.files import BadInput
from lockstep_helper.messages import Message, plain_message

IGNORED = -100
# A private character, which no template treats specially.
STAND_IN = "\U000f0001"


@functools.cache
def load_tokenizer(folder: str) -> Any:
    # transformers would spend seconds on importing PyTorch, which a tokenizer does not need.
    hides_torch = "torch" not in sys.modules
    if hides_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(folder)
    except (OSError, ValueError, KeyError) as error:
        raise BadInput(f"{folder}: transformers cannot load its tokenizer: {error}") from None
    finally:
        if hides_torch:
            del sys.modules["torch"]


def shared_length(first: Any, second: Any) -> int:
    return len(os.path.commonprefix([first, second]))


def with_other_calls(messages: list[Message], index: int) -> list[Message]:
    others = copy.deepcopy(messages)
    others[index]["tool_calls"][-1]["function"]["name"] = STAND_IN
    return others


class Template:
    def __init__(self, folder: str, text: str | None) -> None:
        self.tokenizer = load_tokenizer(folder)
        # A model for images may keep its template with its processor.
        of_processor = Path(folder, "chat_template.json")
        if text is None and of_processor.exists():
            text = json.loads(of_processor.read_bytes())["chat_template"]
        self.text = text
        self.exists = bool(text or self.tokenizer.chat_template)
        self.special = {*self.tokenizer.added_tokens_decoder, *self.tokenizer.all_special_ids}
        self.end_tokens = [id for id in [self.tokenizer.eos_token_id] if id is not None]
        self.notes: set[str] = set()
        # Those of the current row, such as enable_thinking.
        self.variables: dict[str, Any] = {}

    def render(self, messages: list[Message], tools: Any, asks: bool = False) -> str:
        import jinja2

        if not self.exists:
            raise BadInput("the model has no chat template. Name a file in data.chat_template.")
        options = self.variables | {
            "chat_template": self.text,
            "add_generation_prompt": asks,
            "tokenize": False,
        }
        try:
            return self.tokenizer.apply_chat_template(
                list(map(plain_message, messages)), tools, **options
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise BadInput(f"the model's chat template refuses it: {error}") from None

    def check_nothing_is_lost(
        self, text: str, messages: list[Message], tools: Any, asks: bool
    ) -> None:
        advice = "Remove that, or name another template in data.chat_template."
        if tools and self.render(messages, None, asks) == text:
            raise BadInput(f"the model's chat template leaves out its tools. {advice}")
        for index, message in enumerate(messages):
            role = message["role"]
            if (
                "tool_calls" in message
                and self.render(with_other_calls(messages, index), tools, asks) == text
            ):
                raise BadInput(f"the model's chat template leaves out its tool calls. {advice}")
            said = [part["text"] for part in message["content"] if part["type"] == "text"]
            thought = message.get("reasoning_content", "")
            if role == "assistant" and said and "</think>" in said[-1]:
                thought, said[-1] = said[-1].rsplit("</think>", 1)
            if thought.replace("<think>", "").strip() not in text:
                self.notes.add("the model's chat template leaves out the reasoning of some turns.")
            for piece in map(str.strip, said):
                # A template may quote what a tool has answered.
                forms = (
                    piece,
                    json.dumps(piece)[1:-1],
                    json.dumps(piece, ensure_ascii=False)[1:-1],
                )
                if not any(form in text for form in forms):
                    raise BadInput(
                        f"the model's chat template leaves out the {role}'s text. {advice}"
                    )

    def span_of(
        self, text: str, messages: list[Message], index: int, tools: Any
    ) -> tuple[int, int]:
        """Where an assistant's turn lies in the text, which is what changes if it is replaced.

        A template may write a turn differently once another follows, so the text of a shorter chat
        would not tell.
        """
        replaced = {"role": "assistant", "content": [{"type": "text", "text": STAND_IN}]}
        try:
            other = self.render([*messages[:index], replaced, *messages[index + 1 :]], tools)
        except BadInput:
            # Mistral's wants a call before each result, so the results are replaced as well.
            rest = itertools.dropwhile(lambda each: each["role"] != "user", messages[index:])
            other = self.render([*messages[:index], replaced, *rest], tools)
            start = shared_length(other, text)
            return start, max(start, text.find(self.tokenizer.eos_token, start))
        before, _, after = other.partition(STAND_IN)
        start = shared_length(before, text)
        if start < len(before) and index > 0:
            # The turn has reasoning or calls in place of the template's usual opening.
            start = min(start, len(self.opening(text, messages[:index], tools)) or start)
        return start, max(start, len(text) - shared_length(after[::-1], text[::-1]))

    def opening(self, text: str, messages: list[Message], tools: Any) -> str:
        """What the template writes to ask for a turn, if the text starts with that."""
        asking = self.render(messages, tools, asks=True)
        return asking if text.startswith(asking) else ""

    def encode(self, text: str, adds_special: bool = False) -> Any:
        try:
            return self.tokenizer(
                text, add_special_tokens=adds_special, return_offsets_mapping=True
            )
        except (TypeError, UnicodeError):
            raise BadInput(
                "its text is not valid Unicode, as when an emoji is cut in two."
            ) from None

    def encode_chat(
        self, messages: list[Message], tools: Any, first_target: int | None
    ) -> tuple[list[int], list[int]]:
        """The ids and their labels. Without a `first_target`, they ask for the next turn."""
        asks = first_target is None
        text = self.render(messages, tools, asks)
        if not asks and (folded := self.with_system_in_last_question(text, messages, tools)):
            messages, text = folded, self.render(folded, tools)
            first_target = max((first_target or 0) - 1, 0)
        self.check_nothing_is_lost(text, messages, tools, asks)
        encoded = self.encode(text)
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        labels = [IGNORED] * len(ids)
        for index in range(first_target or 0, 0 if asks else len(messages)):
            if messages[index]["role"] != "assistant" or not messages[index]["weight"]:
                continue
            start, end = self.span_of(text, messages, index, tools)
            first = next((at for at, (_, stop) in enumerate(offsets) if stop > start), len(ids))
            last = next((at for at in range(first, len(ids)) if offsets[at][1] > end), len(ids))
            last = self.end_of_turn(text, ids, offsets, last, end)
            labels[first:last] = ids[first:last]
        return ids, labels

    def with_system_in_last_question(
        self, text: str, messages: list[Message], tools: Any
    ) -> list[Message] | None:
        """Mistral's template puts it there when it asks for an answer, and drops it after one."""
        system = plain_message(messages[0])["content"]
        if messages[0]["role"] != "system" or len(messages) < 3 or str(system).strip() in text:
            return None
        folded = copy.deepcopy(messages[1:])
        folded[-2]["content"].insert(0, {"type": "text", "text": f"{system}\n\n"})
        asked = (self.render(chat[:-1], tools, asks=True) for chat in (folded, messages))
        return folded if len(set(asked)) == 1 else None

    def end_of_turn(self, text: str, ids: list[int], offsets: Any, last: int, end: int) -> int:
        """After the special token that follows the content, with at most white space between."""
        for at in range(last, len(ids)):
            if text[max(offsets[at][0], end) : offsets[at][1]].strip():
                if ids[at] in self.special:
                    return at + 1
                break
        self.notes.add("the model's chat template ends some turns with no special token.")
        return min(last + 1, len(ids))

    def encode_text(self, prompt: str, answer: str | None) -> tuple[list[int], list[int]]:
        """Without the template. An answer is the target, and gets the end token."""
        text = prompt + (answer or "")
        has_start = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        encoded = self.encode(text, adds_special=not has_start)
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        first = next((at for at, (_, stop) in enumerate(offsets) if stop > len(prompt)), len(ids))
        has_end = self.tokenizer.eos_token and text.rstrip().endswith(self.tokenizer.eos_token)
        if answer is not None and not has_end and ids[-1:] != self.end_tokens:
            ids += self.end_tokens
        return ids, [IGNORED] * first + ids[first:]

    def has_markup(self, text: str) -> bool:
        """Whether a template has been applied to it already."""
        return "[INST]" in text or any(map(text.lstrip().startswith, self.openers))

    @functools.cached_property
    def openers(self) -> list[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        return [token.content for token in added if token.special]
