"""transformers' and PEFT's side of the language benchmarks."""

import json
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
from peer_timing import DEVICE, RANK, milliseconds, result
from torch.nn.utils.rnn import pad_sequence


def generate(folder: str, new_tokens: str, *lengths: str) -> None:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    sizes = list(map(int, lengths))
    prompts = list((torch.arange(sum(sizes)) + 1000).split(sizes))
    ids = pad_sequence(prompts, batch_first=True, padding_side="left")
    model.generation_config.eos_token_id = None
    said = []

    @torch.inference_mode()
    def work() -> None:
        said.append(model.generate(ids, attention_mask=ids > 0, max_new_tokens=int(new_tokens)))

    result("ms", milliseconds(1, work))
    result("checksum", said[-1][:, ids.size(1) :].sum().item())


def lora(folder: str, data: str, rows_per_rank: str, steps_per_block: str) -> None:
    """It computes no logits before a batch's first target. On a GPU it runs in bf16."""
    import peft
    from transformers import AutoModelForCausalLM

    on_gpu = DEVICE.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(DEVICE)
        torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each length.
    dist.init_process_group("nccl" if on_gpu else "gloo")
    dtype = torch.bfloat16 if on_gpu else torch.float32
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32)).train()
    model = torch.nn.parallel.DistributedDataParallel(
        adapted, gradient_as_bucket_view=True, static_graph=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0, fused=True)
    rows = list(map(json.loads, Path(data).read_text().splitlines()))
    share, steps, losses = int(rows_per_rank), count(), []

    def one_step() -> None:
        batch = rows[next(steps) * share * dist.get_world_size() :][: share * dist.get_world_size()]
        own = batch[RANK * share :][:share]
        # Padding on the right needs no mask.
        ids, labels = (
            pad_sequence([torch.tensor(row[key]) for row in own], True, padding)
            for key, padding in (("input_ids", 0), ("labels", -100))
        )
        first = max(int((labels != -100).any(0).int().argmax()), 1)
        ids, labels = ids.to(DEVICE), labels.to(DEVICE)
        kept = torch.arange(first - 1, ids.size(1) - 1, device=DEVICE)
        with torch.autocast(DEVICE.type, dtype, enabled=on_gpu):
            logits = model(ids, use_cache=False, logits_to_keep=kept).logits.float()
        targets = sum(label != -100 for row in batch for label in row["labels"][1:])
        total = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), labels[:, first:].flatten(), reduction="sum"
        )
        optimizer.zero_grad()
        (total * dist.get_world_size() / targets).backward()
        optimizer.step()
        losses.append(total.detach() / targets)

    result("step_ms", milliseconds(int(steps_per_block), one_step))
    dist.all_reduce(losses[0])
    result("loss", losses[0].item())
    if on_gpu:
        result("peak_mib", torch.cuda.max_memory_reserved() >> 20)
