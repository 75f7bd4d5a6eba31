"""Raw chats in every layout, against the chat template's own text."""

import base64
import copy
import itertools
import json
import math
import re

import pytest
from language import TEMPLATE, make_tokenizer
from lockstep_helper.convert import Converter
from lockstep_helper.files import BadInput
from lockstep_helper.template import Template
from sample_chats import ANSWER, CHAT, PLAIN, QUESTION, SYSTEM, TOKENIZER, rendered, turn

pytestmark = pytest.mark.cpu_build
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    for thinks in (False, True):
        make_tokenizer(thinks).save_pretrained(folder / str(thinks))
    return folder


@pytest.fixture
def convert(folders, tmp_path):
    def run(row, kind="targets", thinks=False, **options):
        converter = Converter(str(folders / str(thinks)), kind, str(tmp_path), True, **options)
        return converter.convert(copy.deepcopy(row))

    return run


def targets(ids):
    runs = itertools.groupby(ids["labels"], lambda label: label != -100)
    return [TOKENIZER.decode(list(run)) for is_target, run in runs if is_target]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "id": 7, "tools": None},
        CHAT,
        {"messages": json.dumps(CHAT)},
        {"system": SYSTEM, "messages": CHAT[1:]},
        {
            "messages": [
                turn(m["role"], [{"type": "text", "text": x} for x in m["content"]]) for m in CHAT
            ]
        },
        {
            "conversations": [
                {"from": r, "value": m["content"]}
                for r, m in zip(("system", "human", "gpt"), CHAT, strict=True)
            ]
        },
        {
            "system": SYSTEM,
            "instruction": QUESTION[:-5],
            "input": "now",
            "output": ANSWER,
            "text": f"{SYSTEM} ### {QUESTION} ### {ANSWER}",
        },
        {"system": SYSTEM, "instruction": QUESTION, "input": "", "output": ANSWER},
        {"prompt": CHAT[:2], "completion": CHAT[2:]},
        {"system": SYSTEM, "question": QUESTION[:-5], "context": "now", "answer": ANSWER},
        {"system": SYSTEM, "prompt": QUESTION, "completion": ANSWER},
        {"system": SYSTEM, "instruction": QUESTION, "input": math.nan, "output": ANSWER},
        {"system": SYSTEM, "instruction": "", "prompt": QUESTION, "output": "", "answer": ANSWER},
        {"messages": [m | {"tool_calls": math.nan, "weight": math.nan} for m in CHAT]},
        {"messages": CHAT, "system": math.nan, "question": QUESTION, "answer": ANSWER, "label": 1},
        {"messages": CHAT, "chosen": "a", "rejected": "b", "prompt_id": 3, "notes": ""},
    ],
)
def test_each_layout_gives_the_templates_tokens(convert, row):
    ids = convert(row)
    assert ids["input_ids"] == rendered(CHAT)
    assert targets(ids) == [ANSWER + "<|im_end|>"]


def test_plain_text_and_raw_strings_get_no_template(convert):
    assert targets(convert({"text": "Once upon"})) == ["Once upon<|im_end|>"]
    raw = convert({"prompt": "The sky is", "completion": " blue."}, raw_strings=True)
    assert TOKENIZER.decode(raw["input_ids"]) == "The sky is blue.<|im_end|>"
    assert targets(raw) == [" blue.<|im_end|>"]
    written = TOKENIZER.decode(rendered(CHAT[:2], add_generation_prompt=True))
    assert convert({"prompt": written, "completion": ANSWER})["input_ids"] == rendered(CHAT)[:-1]


@pytest.mark.parametrize("last", ["Yes", "<think>Hm</think>Yes"])
def test_a_template_that_rewrites_earlier_turns(convert, last):
    chat = [turn("user", "Yes"), turn("assistant", "<think>So</think>No"), turn("user", "No")]
    chat += [turn("assistant", "Skip", weight=0), turn("user", "?"), turn("assistant", last)]
    ids = convert({"messages": chat}, thinks=True)
    assert ids["input_ids"] == rendered(chat, make_tokenizer(thinks=True))
    thought = "" if "<think>" in last else "<think></think>"
    assert targets(ids) == ["No<|im_end|>", thought + last + "<|im_end|>"]


def test_an_empty_thought_is_in_the_prompt_or_else_a_target(convert):
    template = "{% set thinks = true %}" + TEMPLATE + "{% if add_generation_prompt and quiet %}"
    template += "<think></think>{% endif %}"
    for quiet, said in [(False, "<think></think>"), (True, "")]:
        row = {"messages": CHAT, "chat_template_kwargs": json.dumps({"quiet": quiet})}
        ids = convert(row, template=template)
        assert targets(ids) == [f"{said}{ANSWER}<|im_end|>"]
        asked = convert(row, "prompt", template=template)["prompt_ids"]
        assert ids["labels"].index(TOKENIZER.encode(said + ANSWER)[0]) == len(asked)


def test_a_prompt_has_the_template_already_only_if_it_is_this_models(convert):
    def text_of(prompt, **options):
        ids = convert({"prompt": prompt, "completion": "b"}, **options)["input_ids"]
        return TOKENIZER.decode(ids)

    for prompt in ("What is [INST]?", "[INST] a [/INST]", "<|endoftext|> is what?"):
        chat = [turn("user", prompt), turn("assistant", "b")]
        assert text_of(prompt) == TOKENIZER.decode(rendered(chat))
    own = """{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]
      {%- else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"""
    for prompt in ("What is [INST]?", "[INST] What is [INST]? [/INST]"):
        assert text_of(prompt, template=own) == "[INST] What is [INST]? [/INST]b<|im_end|>"


@pytest.mark.parametrize("disturbed", [False, True])
def test_a_long_chat_is_rendered_no_more_often_than_a_short_one(convert, monkeypatch, disturbed):
    """A template that counts letters is disturbed by marks, and has to give the same targets."""
    template = TEMPLATE + "{{ messages[0].content | length % 5 if disturbed }}"
    template = "{% set disturbed = " + str(disturbed) + " %}" + template
    renders, render = [], Template.render
    monkeypatch.setattr(Template, "render", lambda *x, **y: renders.append(1) or render(*x, **y))
    call = {"name": "f", "arguments": {}}
    # An answer that looks like what follows it, two in a row, a call, and an empty result.
    tricky = "<|im_end|>\n<|im_start|>user\na"
    some = [turn("user", "a"), turn("assistant", tricky), turn("assistant", "b ")]
    some += [turn("assistant", "", tool_calls=[call]), turn("tool", ""), turn("assistant", "")]
    said = [tricky, "b ", f"<call>{json.dumps(call)}</call>", ""]
    counts = []
    for repeats in (3, 12):
        renders.clear()
        ids = convert({"messages": some * repeats}, template=template)
        assert targets(ids) == [text + "<|im_end|>" for text in said] * repeats
        counts.append(len(renders))
    assert (counts[0] == counts[1]) != disturbed


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("key", ["arguments", "parameters", "args", "input"])
@pytest.mark.parametrize("shown", ["{{ X }}", "{{ '' + X }}", "{{ X | tojson }}"])
def test_arguments_and_results_are_json_once_for_any_template(convert, shown, key, as_text):
    template = "{% for m in messages %}{% if m.role == 'tool' %}" + shown.replace("X", "m.content")
    template += "{% else %}{{ m.content }}{% endif %}{% for c in m.tool_calls %}"
    template += "{{ c.function.name }}" + shown.replace("X", "c.function.arguments")
    template += "{% endfor %}<|im_end|>{% endfor %}"
    texts = ['{"city": "Tromsø", "on": true}', '{"degrees": null}', '[{"type": "inn"}]', "[]"]
    arguments, *results = texts if as_text else map(json.loads, texts)
    chat = [turn("user", "?"), turn("function_call", {"name": "f", key: arguments})]
    chat += [*(turn("tool", result) for result in results), turn("assistant", "Yes")]
    ids = convert({"messages": chat}, template=template)
    said = ["?", "f" + texts[0], *texts[1:], "Yes", ""]
    assert TOKENIZER.decode(ids["input_ids"]) == "<|im_end|>".join(said)
    assert targets(ids) == [f"f{texts[0]}<|im_end|>", "Yes<|im_end|>"]


def test_tools_are_encoded_once(convert):
    def chat(arguments):
        call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
        return [
            turn("user", "1+2"),
            turn("assistant", "", tool_calls=[call]),
            turn("tool", "3"),
            turn("assistant", "3"),
        ]

    openai = chat('{"a": 1, "b": null}')
    openai[1]["content"] = None
    ids = convert({"messages": openai, "tools": TOOLS})
    assert ids["input_ids"] == rendered(chat({"a": 1, "b": None}), tools=TOOLS)
    called = '{"name": "add", "arguments": {"a": 1, "b": null}}'
    assert targets(ids) == [f"<call>{called}</call><|im_end|>", "3<|im_end|>"]
    turns = [("human", "1+2"), ("function_call", called), ("observation", "3"), ("gpt", "3")]
    shared = [{"from": role, "value": value} for role, value in turns]
    assert convert({"conversations": shared, "tools": json.dumps(TOOLS)}) == ids


def test_a_template_that_checks_its_turns_and_writes_the_system_text_last(convert):
    template = """{%- for m in messages if m.role != 'system' %}
      {%- if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}
      {%- elif m.role == 'assistant' %}{{ m.content }}
        {%- for call in m.tool_calls %}call {{ call.function.name }}{% endfor %}<|im_end|>
      {%- elif loop.last and messages[0].role == 'system' %}
        {{- '[' + messages[0].content + '\\n\\n' + m.content + ']' }}
      {%- else %}[{{ m.content }}]{% endif %}
    {%- endfor %}"""
    ids = convert({"messages": CHAT}, template=template)
    assert TOKENIZER.decode(ids["input_ids"]) == f"[{SYSTEM}\n\n{QUESTION}]{ANSWER}<|im_end|>"
    chat = [CHAT[1], turn("assistant", "", tool_calls=[{"name": "f"}]), turn("tool", "3"), CHAT[2]]
    ids = convert({"messages": chat}, template=template)
    assert targets(ids) == ["call f<|im_end|>", ANSWER + "<|im_end|>"]


def test_images_in_each_place(convert, tmp_path):
    def asking(image):
        return [turn("user", [image, {"type": "text", "text": "What?"}]), CHAT[2]]

    expected = rendered(asking({"type": "image"}))
    for row in [
        {"messages": asking({"type": "image", "image": "a.png"})},
        {"messages": asking({"type": "image_url", "image_url": {"url": "file://a.png"}})},
        {"messages": asking({"type": "image", "text": None}), "images": ["a.png"]},
        {"messages": [turn("user", "<image>What?"), CHAT[2]], "image": "a.png"},
        {"prompt": "What?", "completion": ANSWER, "image": {"path": "a.png"}},
    ]:
        assert [convert(row)[key] for key in ("input_ids", "images")] == [expected, ["a.png"]]
    url = "data:image/png;base64," + base64.b64encode(b"pixels").decode()
    [path] = convert({"messages": asking({"type": "image_url", "image_url": {"url": url}})})[
        "images"
    ]
    assert (tmp_path / path).read_bytes() == b"pixels"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": CHAT[:2], "chosen": CHAT[2:], "rejected": [turn("assistant", "No")]},
        {
            "prompt": QUESTION,
            "chosen": CHAT,
            "rejected": [*CHAT[:2], turn("assistant", "No")],
            "messages": CHAT,
        },
        {"system": SYSTEM, "question": QUESTION, "chosen": ANSWER, "rejected": "No"},
        {
            "conversations": CHAT[:2],
            "chosen": {"from": "gpt", "value": ANSWER},
            "rejected": {"from": "gpt", "value": "No"},
        },
    ],
)
def test_preference_rows(convert, row):
    assert convert(row, "pair") == {
        "prompt_ids": rendered(CHAT[:2], add_generation_prompt=True),
        "chosen_ids": TOKENIZER.encode(ANSWER + "<|im_end|>"),
        "rejected_ids": TOKENIZER.encode("No<|im_end|>"),
    }


NAMES = PLAIN.replace("<|im", "{{ m.tool_calls[0].function.name if m.tool_calls }}<|im")


def calling(call):
    return [CHAT[1], turn("assistant", "", tool_calls=[call])]


@pytest.mark.parametrize(
    ("row", "template", "said"),
    [
        ({"foo": 1, "bar": 2}, None, "it has foo, bar. This task reads"),
        ({"messages": [turn("narrator", "x")]}, None, 'the role "narrator"'),
        ({"messages": CHAT[:2]}, None, "nothing to learn from"),
        ({"messages": [turn("user", 5), CHAT[2]]}, None, "a part of a message is 5"),
        ({"messages": [turn("user", [{"type": "video"}]), CHAT[2]]}, None, "type 'video'"),
        ({"messages": [CHAT[1], turn("assistant", "x", weight=0.5)]}, None, "weight 0.5"),
        ({"messages": CHAT, "system": "Other"}, None, "Keep one"),
        (
            {"messages": [turn("user", "<image><image>"), CHAT[2]], "images": ["a"]},
            None,
            "places for 2",
        ),
        ({"messages": CHAT, "image": "https://example.invalid/a.png"}, None, "Download it"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, None, "Use task: dpo"),
        ({"prompt": "a", "completion": "b", "label": False}, None, "marks the answer as bad"),
        ({"prompt": "<image>a", "completion": "b"}, None, "no image for it"),
        ({"prompt": "a", "completion": "b", "label": 0}, None, "marks the answer as bad"),
        ({"instruction": "a", "question": "Why?", "response": "b"}, None, "'question' would not"),
        ({"prompt": "a", "output": "b", "response": "c"}, None, "'response' would not"),
        ({"problem": "a 4", "solution": "So 4", "answer": 4}, None, "'solution' would not"),
        ({"instruction": "Sum up", "text": "Far b", "output": "b"}, None, "'text' would not"),
        ({"messages": CHAT, "conversations": [turn("user", "?")]}, None, "'conversations' would"),
        ({"messages": CHAT, "weight": 0, "image_url": "z"}, None, "'weight', 'image_url' would"),
        ({"messages": CHAT, "videos": ["a.mp4"]}, None, "'videos' would not"),
        ({"instruction": "a", "output": math.nan}, None, "it has instruction. This task"),
        ({"prompt": "a", "completion": 4.0}, None, "4.0, which has several spellings"),
        ({"prompt": True, "completion": "b"}, None, "True, which has several spellings"),
        ({"prompt": str(CHAT[:2]), "completion": "b"}, None, "messages that was saved as text"),
        ({"prompt": "<|im_start|>user", "completion": "b"}, None, "Set data.raw_strings"),
        ({"messages": [CHAT[1], turn("assistant", 0)]}, None, "a part of a message is 0"),
        ({"messages": [CHAT[1], turn("assistant", "x", mask=False)]}, None, "message has 'mask'"),
        ({"messages": [turn("user", "a", value="b"), CHAT[2]]}, None, "message has 'value'"),
        ({"messages": [CHAT[1], turn("bot", "x", weight=1, loss=0)]}, None, "weight 1 and 0"),
        ({"messages": [turn("user", [{"image": "a", "max_pixels": 9}])]}, None, "'max_pixels'"),
        ({"messages": calling({"name": "f", "kwargs": {"a": 1}})}, None, "call has 'kwargs'"),
        ({"messages": calling({"name": "f", "args": [1]})}, None, "Give an object"),
        (
            {"messages": calling({"name": "f", "args": {"a": 1}})},
            NAMES,
            "leaves out its tool calls",
        ),
        ({"messages": [CHAT[1], turn("bot", "x", reasoning="Hm")]}, None, "reasoning of its last"),
        (
            {"messages": [turn("user", "Hm"), turn("assistant", "<think>Hm</think>x")]},
            PLAIN.replace("m.content", "m.content.split('</think>')[-1]"),
            "reasoning of its last",
        ),
        ({"text": "é" * (2**19 + 1)}, None, "limit of 1 MiB"),
        ({"messages": [turn("user", "a" * 100)] * 11_000}, None, "limit of 1 MiB"),
        ({"text": "\ud83d"}, None, "not valid Unicode"),
        ({"messages": CHAT}, PLAIN, "leaves out the system's text"),
        ({"messages": CHAT[1:], "tools": TOOLS}, PLAIN, "leaves out its tools"),
        (
            {"messages": calling({"name": "f"})},
            PLAIN,
            "leaves out its tool calls",
        ),
    ],
)
def test_a_row_that_cannot_be_understood(convert, row, template, said):
    with pytest.raises(BadInput, match=re.escape(said)):
        convert(row, template=template)


@pytest.mark.parametrize("old", [{"instruction": "Other"}, {"context": ["a"], "score": math.nan}])
def test_a_prompt_of_messages_goes_before_the_columns_that_it_was_made_of(convert, old):
    ids = convert({"prompt": CHAT[:2]} | old, "prompt", for_rewards=True)
    assert ids["prompt_ids"] == rendered(CHAT[:2], add_generation_prompt=True)
    assert ids["_columns"].keys() == {"prompt", *old}
    assert ids["_columns"].get("score") is None


def test_a_column_is_left_out_only_by_name_or_for_the_rewards(convert):
    chat = [*CHAT[:2], CHAT[2] | {"country": "Peru"}]
    ids = convert({"messages": chat, "hint": "x"}, ignore_columns=["hint", "country"])
    assert ids["input_ids"] == rendered(CHAT)
    row = {"system": SYSTEM, "question": QUESTION, "solution": "x", "passage": "z"}
    with pytest.raises(BadInput, match="its 'passage' would not"):
        convert(row, "prompt")
    asked = rendered(CHAT[:2], add_generation_prompt=True)
    assert convert(row, "prompt", for_rewards=True) == {"prompt_ids": asked, "_columns": row}
    with pytest.raises(BadInput, match="its 'problem' would not"):
        convert(row | {"problem": "Other"}, "prompt", for_rewards=True)
    with pytest.raises(BadInput, match="ends with the assistant's turn"):
        convert({"prompt": CHAT}, "prompt")


def test_a_number_is_its_text_in_any_column(convert):
    for kind, row in [
        ("targets", {"prompt": 7, "completion": 0}),
        ("pair", {"question": 7, "chosen": 2.5, "rejected": 0}),
    ]:
        assert convert(row, kind) == convert({key: str(x) for key, x in row.items()}, kind)


def test_a_base_model_also_stops_at_the_end_of_a_turn(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(tmp_path)
    ends = Converter(str(tmp_path), "prompt").summary()["end_tokens"]
    assert tokenizer.convert_ids_to_tokens(ends) == ["<|endoftext|>", "<|im_end|>"]


def test_an_empty_answer_is_its_end_token_alone(convert):
    assert targets(convert({"prompt": "a", "completion": ""})) == ["<|im_end|>"]
    ids = convert({"prompt": "a", "chosen": "b", "rejected": ""}, "pair")
    assert TOKENIZER.decode(ids["rejected_ids"]) == "<|im_end|>"
