"""Sharded models and their optimizer."""

import copy

import lockstep
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import (
    DEVICE,
    RANK,
    assert_same,
    batches,
    chats,
    own_loss,
    tiny_qwen,
    train,
    with_lora,
)

OPTIONS = {"lr": 1e-2, "eps": 1e-3}


def trainable(model):
    return [each for each in model.parameters() if each.requires_grad]


def assert_steps_alike(model, plain, data, loss_of=own_loss, **options):
    expected = train(plain, data, loss_of, torch.optim.AdamW(trainable(plain), **OPTIONS))
    wrapped = lockstep.DataParallel(model, **options)
    found = train(wrapped, data, loss_of, lockstep.AdamW(trainable(wrapped), **OPTIONS))
    assert_same((found, model.state_dict()), (expected, plain.state_dict()), 2e-5)
    return wrapped


@pytest.mark.parametrize("sharding", ["optimizer", "full"])
@pytest.mark.parametrize("has_lora", [False, True])
def test_it_equals_one_process_and_from_pretrained_loads_it(sharding, has_lora, folder):
    import peft
    import transformers

    base = tiny_qwen(tie_word_embeddings=True)
    model = with_lora(copy.deepcopy(base)) if has_lora else base
    plain = copy.deepcopy(model).to(DEVICE)
    assert_steps_alike(model, plain, chats(), sharding=sharding).save_pretrained(folder)
    if has_lora:
        loaded = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_same(loaded.state_dict(), plain.state_dict(), 2e-5)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_the_gradient_checkpointing_of_transformers_recomputes_each_block(is_reentrant):
    model = tiny_qwen().to(DEVICE)
    plain, calls = copy.deepcopy(model), []
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    model.model.layers[1].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    assert_steps_alike(model, plain, chats([6, 7]), sharding="full")
    assert len(calls) == 4


def test_checkpointing_inside_a_block():
    class Block(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False), x.sum(1)

    class Net(nn.ModuleList):
        def forward(self, x):
            for block in self:
                x, side = block(x)
            return x + side[:, None]

    model = Net(Block(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)) for _ in range(2))
    plain, calls = copy.deepcopy(model).to(DEVICE), []
    model[1][0].register_forward_hook(lambda module, *_: calls.append(module.training))
    data = batches(3, sizes=(6, 7), dtype=torch.float)
    loss_of = lambda model, batch: model(batch[0]).square().mean()  # noqa: E731
    assert_steps_alike(model, plain, data, loss_of, sharding="full", blocks=[Block])
    assert sum(calls) == 4


@pytest.mark.parametrize("has_lora", [False, True])
def test_a_model_on_the_meta_device_is_filled_from_a_folder(has_lora, folder):
    plain = tiny_qwen(tie_word_embeddings=True)
    if RANK == 0:
        plain.save_pretrained(folder, max_shard_size="8KB")
    lockstep.group.barrier()
    with torch.device("meta"):
        model = tiny_qwen(tie_word_embeddings=True)
    if not has_lora:
        assert_steps_alike(model, plain.to(DEVICE), chats(), sharding="full", weights=folder)
        return
    wrapped = lockstep.DataParallel(with_lora(model), sharding="full", weights=folder)
    (batch,) = chats([7])
    optimizer = lockstep.AdamW(trainable(wrapped), **OPTIONS)
    first, second = train(wrapped, [batch] * 2, own_loss, optimizer)
    assert_same(first, own_loss(plain.to(DEVICE), batch).item(), 1e-5)
    assert second < first


def test_state_dicts_go_to_and_from_a_plain_model():
    def make_optimizer(kind, model):
        groups = [
            [p for p in model.parameters() if (p.dim() > 1) == wide] for wide in (True, False)
        ]
        return kind([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], **OPTIONS)

    plain, data = tiny_qwen().to(DEVICE), chats([6, 7])
    stock = make_optimizer(torch.optim.AdamW, plain)
    train(plain, data, own_loss, stock)
    wrapped = lockstep.DataParallel(tiny_qwen(), sharding="full")
    ours = make_optimizer(lockstep.AdamW, wrapped)
    wrapped.module.load_state_dict(plain.state_dict())
    stock.param_groups[1]["lr"] = 0.03
    ours.load_state_dict(stock.state_dict())
    assert_same(train(wrapped, data, own_loss, ours), train(plain, data, own_loss, stock), 2e-5)
    assert_same(ours.state_dict()["state"], stock.state_dict()["state"], 2e-5)
    stock.load_state_dict(ours.state_dict())
    assert_same(train(wrapped, data, own_loss, ours), train(plain, data, own_loss, stock), 2e-5)


def test_clipping_and_a_scheduler():
    model, data = tiny_qwen().to(DEVICE), chats([6, 7, 3])
    plain, wrapped = copy.deepcopy(model), lockstep.DataParallel(model, sharding="optimizer")
    stock = torch.optim.AdamW(plain.parameters(), **OPTIONS)
    ours = lockstep.AdamW(wrapped.parameters(), clip_norm=0.1, **OPTIONS)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.1, 5) for each in (stock, ours)]
    for batch in data:
        stock.zero_grad()
        own_loss(plain, batch).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        stock.step()
        train(wrapped, [batch], own_loss, ours)
        assert_same(ours.gradient_norm, norm, 1e-4)
        for each in schedulers:
            each.step()
    assert_same(model.state_dict(), plain.state_dict(), 2e-5)


def test_mistakes_name_their_remedies():
    with pytest.raises(ValueError, match=r"blocks=\[...\]"):
        lockstep.DataParallel(nn.Linear(1, 1), sharding="full")
    with pytest.raises(ValueError, match="meta device. Pass the model's values"):
        lockstep.DataParallel(nn.Linear(1, 1, device="meta"), sharding="optimizer")
    with pytest.raises(ValueError, match='the weights lack "bias"'):
        lockstep.DataParallel(nn.Linear(1, 1, device="meta"), weights={"weight": torch.ones(1, 1)})
    with pytest.raises(ValueError, match="parameters of a wrapped model"):
        lockstep.AdamW(nn.Linear(1, 1).parameters())
    wrapped = lockstep.DataParallel(tiny_qwen(), sharding="full").to(f"{DEVICE.type}:0")
    with pytest.raises(ValueError, match="cannot be moved or cast"):
        wrapped.module.model.layers.half()
    with pytest.raises(RuntimeError, match="Read it with state_dict"):
        wrapped.module.model.layers[0].mlp.up_proj.weight.clone()
    own_loss(wrapped, chats([6])[0]).backward()
    with pytest.raises(RuntimeError, match="lockstep.AdamW"):
        torch.optim.AdamW(wrapped.parameters()).step()
