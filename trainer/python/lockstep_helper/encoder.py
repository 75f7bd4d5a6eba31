"""Turns a chat or plain text into token ids, and finds the targets among them."""

import bisect
import copy
import functools

from lockstep_helper.files import BadInput
from lockstep_helper.messages import Message, plain_message
from lockstep_helper.template import ADVICE, Template
from lockstep_helper.turns import Span, Turns

IGNORED = -100

# The ids and their labels.
Encoded = tuple[list[int], list[int]]


def thought_of(message: Message) -> str:
    said = "".join(part.get("text", "") for part in message["content"])
    thought = said.rpartition("</think>")[0].replace("<think>", "").strip()
    return message.get("reasoning_content", "").strip() or thought


def token_at(offsets: list[Span], place: int) -> int:
    """The first token that ends after that place in the text."""
    return bisect.bisect_right(offsets, place, key=lambda offset: offset[1])


class Encoder:
    def __init__(self, template: Template) -> None:
        self.template, self.tokenizer = template, template.tokenizer
        self.special = {*self.tokenizer.added_tokens_decoder, *self.tokenizer.all_special_ids}
        self.end_of_text = [id for id in [self.tokenizer.eos_token_id] if id is not None]
        self.notes: set[str] = set()

    def end_tokens(self) -> list[int]:
        """The tokenizer's, and the one that ends a turn, which for a base model is another."""
        after, _ = self.encode(self.template.closing().strip())
        of_turn = [id for id in after[:1] if id in self.special]
        return list(dict.fromkeys(self.end_of_text + of_turn))

    def encode(self, text: str, adds_special: bool = False) -> tuple[list[int], list[Span]]:
        try:
            encoded = self.tokenizer(
                text, add_special_tokens=adds_special, return_offsets_mapping=True
            )
        except (TypeError, UnicodeError):
            raise BadInput(
                "its text is not valid Unicode, as when an emoji is cut in two."
            ) from None
        return encoded["input_ids"], encoded["offset_mapping"]

    def encode_chat(self, messages: list[Message], first_target: int | None) -> Encoded:
        """Without a `first_target`, the ids ask for the next turn."""
        template, asks = self.template, first_target is None
        shaped = template.shaped(messages)
        text = template.render(shaped, asks)
        if not asks and (folded := self.with_system_in_last_question(text, messages)):
            return self.encode_chat(folded, max((first_target or 0) - 1, 0))
        turns = Turns(shaped, text, functools.partial(template.render, asks=asks))
        if not turns.shows_calls:
            raise BadInput(f"the model's chat template leaves out its tool calls. {ADVICE}")
        template.check_nothing_is_lost(text, shaped, asks)
        ids, offsets = self.encode(text)
        labels = [IGNORED] * len(ids)
        if first_target is None:
            return ids, labels
        spans = turns.spans(template.opening(), self.tokenizer.eos_token or "")
        targets = [index for index in spans if index >= first_target and messages[index]["weight"]]
        for index in targets:
            start, end = spans[index]
            if thought_of(messages[index]) not in text[start:end]:
                self.leave_out_thought(is_last=index == targets[-1])
            first = token_at(offsets, start)
            last = self.end_of_turn(text, ids, offsets, end)
            labels[first:last] = ids[first:last]
        return ids, labels

    def leave_out_thought(self, is_last: bool) -> None:
        """A reasoning model never sees its earlier thoughts, but has to learn the latest."""
        if is_last:
            raise BadInput(
                f"the model's chat template leaves out the reasoning of its last answer. {ADVICE}"
            )
        self.notes.add("the model's chat template leaves out the reasoning of earlier turns.")

    def with_system_in_last_question(
        self, text: str, messages: list[Message]
    ) -> list[Message] | None:
        """Mistral's template puts it there when it asks for an answer, and drops it after one."""
        system = plain_message(messages[0])["content"]
        if messages[0]["role"] != "system" or len(messages) < 3 or str(system).strip() in text:
            return None
        folded = copy.deepcopy(messages[1:])
        folded[-2]["content"].insert(0, {"type": "text", "text": f"{system}\n\n"})
        chats = (self.template.shaped(chat[:-1]) for chat in (folded, messages))
        return folded if len({self.template.render(x, asks=True) for x in chats}) == 1 else None

    def end_of_turn(self, text: str, ids: list[int], offsets: list[Span], end: int) -> int:
        """After the special token that follows the content, with at most white space between."""
        last = token_at(offsets, end)
        for at in range(last, len(ids)):
            if text[max(offsets[at][0], end) : offsets[at][1]].strip():
                if ids[at] in self.special:
                    return at + 1
                break
        self.notes.add("the model's chat template ends some turns with no special token.")
        return min(last + 1, len(ids))

    def encode_text(self, prompt: str, answer: str | None) -> Encoded:
        """Without the template. An answer is the target, and gets the end token."""
        text = prompt + (answer or "")
        has_start = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        ids, offsets = self.encode(text, adds_special=not has_start)
        # The tokens that the tokenizer adds have no offsets, so these are not in order.
        first = next((at for at, (_, stop) in enumerate(offsets) if stop > len(prompt)), len(ids))
        has_end = self.tokenizer.eos_token and text.rstrip().endswith(self.tokenizer.eos_token)
        if answer is not None and not has_end and ids[-1:] != self.end_of_text:
            ids += self.end_of_text
        return ids, [IGNORED] * first + ids[first:]
