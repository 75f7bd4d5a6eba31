"""Turns chats into the token ids that the trainer reads, with the model's own chat template.

For sft, a line is {"messages": [{"role": …, "content": …}, …]}, and the assistant's turns are the
targets. For dpo, it is {"prompt": a text or messages, "chosen": a text, "rejected": a text}.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

Messages = list[dict[str, str]]


def split_last(tokenizer: Any, messages: Messages) -> tuple[list[int], list[int]]:
    """The tokens that lead up to the last message, and those of that message."""
    before, whole = (
        tokenizer.apply_chat_template(chat, add_generation_prompt=prompts, return_dict=False)
        for chat, prompts in ((messages[:-1], True), (messages, False))
    )
    # An answer's first letters may merge with the end of the template.
    shared = next(
        (i for i, (a, b) in enumerate(zip(before, whole, strict=False)) if a != b), len(before)
    )
    if shared < len(before) - 1:
        raise ValueError("the chat template rewrites earlier turns")
    return whole[:shared], whole[shared:]


def convert(tokenizer: Any, line: dict[str, Any]) -> dict[str, list[int]]:
    if "messages" in line:
        ids: list[int] = []
        labels: list[int] = []
        for end, message in enumerate(line["messages"], 1):
            if message["role"] == "assistant":
                before, answer = split_last(tokenizer, line["messages"][:end])
                ids = before + answer
                labels += [-100] * (len(before) - len(labels)) + answer
        if not ids:
            raise ValueError("the assistant says nothing")
        return {"input_ids": ids, "labels": labels}

    prompt = line["prompt"]
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    chosen, rejected = (
        split_last(tokenizer, [*chat, {"role": "assistant", "content": line[key]}])
        for key in ("chosen", "rejected")
    )
    shared = min(len(chosen[0]), len(rejected[0]))
    return {
        "prompt_ids": chosen[0][:shared],
        "chosen_ids": chosen[0][shared:] + chosen[1],
        "rejected_ids": rejected[0][shared:] + rejected[1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder or name")
    parser.add_argument("chats", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    converted = []
    with arguments.chats.open(encoding="utf-8-sig") as chats:
        for number, text in enumerate(chats, 1):
            try:
                if text.strip():
                    converted.append(json.dumps(convert(tokenizer, json.loads(text))) + "\n")
            except (KeyError, TypeError, ValueError, IndexError) as error:
                parser.error(f"{arguments.chats}:{number}: {error!r}. See --help for the format.")
    arguments.output.write_text("".join(converted))


if __name__ == "__main__":
    main()
