"""Trains a wrapped model and a plain copy of it on the same batches."""

import copy

import lockstep
import torch
from torch import nn

DEVICE, RANK, RANKS = lockstep.group.device, lockstep.group.rank, lockstep.group.size
# Even, ragged, fewer rows than ranks, and one row for each of three ranks.
SIZES = (6, 7, 1, 3, 2)


def batches(*shape, sizes=SIZES, classes=3, dtype=torch.double):
    return [
        (
            torch.randn(rows, *shape, dtype=dtype).to(DEVICE),
            torch.randint(classes, (rows,)).to(DEVICE),
        )
        for rows in sizes
    ]


def cnn():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3)
    ).to(DEVICE, torch.double)


def classify(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def train(model, data, loss_of=classify, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    losses = []
    for batch in data:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_same(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)


def assert_trains_alike(model, loop, wrap=lockstep.DataParallel, tolerance=1e-9):
    """`loop` trains the model that it is given, and returns what else is to be compared."""
    plain, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    expected = loop(plain)
    wrapped = wrap(model)
    assert_same(loop(wrapped), expected, tolerance)
    assert_same(model.state_dict(), plain.state_dict(), tolerance)
    assert any(not each.equal(start[name]) for name, each in plain.state_dict().items())


def own_rows(tensor):
    return tensor.tensor_split(RANKS)[RANK]


def tiny_qwen(**options):
    import transformers

    config = transformers.Qwen2Config(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=1,
        **options,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def chats(sizes=SIZES):
    """Padded rows of very different lengths. The last of several has nothing to learn."""
    all_batches = []
    for rows in sizes:
        tokens = torch.randint(50, (rows, 9))
        mask = torch.arange(9) < torch.randint(3, 10, (rows, 1))
        labels = tokens.where(mask, -100)
        labels[max(rows - 1, 1) :] = -100
        batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}
        all_batches.append({name: each.to(DEVICE) for name, each in batch.items()})
    return all_batches


def own_loss(model, batch):
    return model(**batch).loss
