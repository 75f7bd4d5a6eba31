"""Tiny random models of each family, a tokenizer for them, and transformers' view of a row."""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
]
END, IMAGE = 258, 261
SIZES = {
    "vocab_size": 270,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "bos_token_id": 256,
    "eos_token_id": END,
}
VISION = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "out_hidden_size": 32,
}
VISION |= {"window_size": 56, "fullatt_block_indexes": [1], "initializer_range": 0.1}
# Like Qwen3's, it gives only the last turn its reasoning, and so rewrites the earlier ones.
TEMPLATE = """
{%- if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}
  {%- if m.content is not string %}
    {%- for part in m.content %}
      {{- part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}
    {%- endfor %}
  {%- elif m.role == 'assistant' and thinks %}
    {%- set parts = m.content.split('</think>') %}
    {%- if loop.last %}<think>{{ parts[0][7:] if parts[1:] }}</think>{% endif %}{{ parts[-1] }}
  {%- else %}{{ m.content }}{% endif %}
  {%- for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"""


def make_tokenizer(thinks=False):
    """One token for each byte, and then the special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    template = ("{%- set thinks = true %}" if thinks else "") + TEMPLATE
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template,
    )


def make_model(folder, family, sizes=None, **saving):
    torch.manual_seed(0)
    sizes = SIZES | (sizes or {})
    if family == "qwen2_5_vl":
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 2, 1]}
        config = transformers.Qwen2_5_VLConfig(
            text_config=sizes | {"rope_parameters": rope},
            vision_config=VISION,
            image_token_id=IMAGE,
            vision_start_token_id=259,
            vision_end_token_id=260,
            video_token_id=269,
        )
        model = transformers.Qwen2_5_VLForConditionalGeneration(config)
    else:
        own = {
            "mistral": {"sliding_window": 7},
            "qwen3": {
                "head_dim": 12,
                "use_sliding_window": True,
                "sliding_window": 5,
                "max_window_layers": 1,
            },
        }
        config = transformers.AutoConfig.for_model(family, **sizes, **own.get(family, {}))
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name or "ln_q" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving)
    make_tokenizer(thinks=family == "qwen3").save_pretrained(folder)
    return model


def load_model(folder):
    is_visual = "vision_config" in json.loads((folder / "config.json").read_text())
    kind = (
        transformers.AutoModelForImageTextToText if is_visual else transformers.AutoModelForCausalLM
    )
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def write_image(path, height, width):
    noise = np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path)
    return path.name


def model_inputs(ids, images=(), labels=None):
    """For one row, whose image tokens are expanded here. Returns its labels too."""
    inputs, cells = {}, []
    if images:
        processor = transformers.Qwen2VLImageProcessor()
        inputs = dict(processor([Image.open(path) for path in images], return_tensors="pt"))
        cells = (inputs["image_grid_thw"].prod(1) // 4).tolist()
    copies = torch.tensor([cells.pop(0) if images and id == IMAGE else 1 for id in ids])
    inputs["input_ids"] = torch.tensor(ids).repeat_interleave(copies)[None]
    if images:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).int()
    return inputs, torch.tensor(labels or ids).repeat_interleave(copies)


def token_log_probs(model, ids, labels, images=(), temperature=1):
    inputs, expanded = model_inputs(ids, images, labels)
    logits = model(**inputs, use_cache=False).logits[0, :-1] / temperature
    values = -torch.nn.functional.cross_entropy(logits, expanded[1:], reduction="none")
    return values[expanded[1:] != -100]


def assert_moved_by_gradients(folder, model, rate):
    """One step of SGD has moved the saved weights by the gradients that the model has now."""
    saved = dict(load_model(folder).named_parameters())
    floor = 1e-3 * max(p.grad.abs().max() for p in model.parameters() if p.grad is not None)
    for name, parameter in model.named_parameters():
        expected = torch.zeros(()) if parameter.grad is None else parameter.grad
        error = ((parameter - saved[name]) / rate - expected).abs().max()
        assert error <= 1e-4 * max(expected.abs().max(), floor), name
