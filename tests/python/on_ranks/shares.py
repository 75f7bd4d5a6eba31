"""DistributedDataParallel, the loader and the group."""

import copy
import random

import lockstep
import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, TensorDataset
from twins import DEVICE, RANK, RANKS, assert_same, batches, classify, cnn, own_rows, train

group = lockstep.group


def dataset(samples=15):
    return TensorDataset(*(each.cpu() for each in batches(2, 4, 4, sizes=[samples])[0]))


def on_device(loader):
    return ([each.to(DEVICE) for each in batch] for batch in loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_uneven_and_empty_shares_give_the_weights_of_one_process(workers):
    def loop(model, make_loader):
        sampler = RandomSampler(data, generator=torch.Generator().manual_seed(1))
        loader = make_loader(data, batch_size=7, sampler=sampler, num_workers=workers)
        assert len(loader) == 3
        for _ in range(2):
            train(model, on_device(loader))

    data, model = dataset(), cnn()
    plain = copy.deepcopy(model)
    loop(plain, DataLoader)
    wrapped = lockstep.DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=1)
    loop(wrapped, lockstep.DataLoader)
    assert_same(model.state_dict(), plain.state_dict())
    wrapped.check_replicas()


def test_each_epoch_has_every_sample_once_in_a_new_order():
    samples = [{"name": f"n{index}", "index": index} for index in range(13)]
    loader, orders = lockstep.DataLoader(samples, batch_size=4, shuffle=True), []
    for _ in range(2):
        own = list(loader)
        assert len(own) == len(loader) == 4
        assert all(each["name"] == [f"n{at}" for at in each["index"].tolist()] for each in own)
        orders.append(sum(group.all_gather_object(sum((b["name"] for b in own), [])), []))
        assert sorted(orders[-1]) == sorted(each["name"] for each in samples)
    assert orders[0] != orders[1] and loader.epoch == 2


def test_the_ranks_augment_differently():
    random.seed(0)
    lockstep.DataLoader(dataset(), batch_size=4)
    assert len(set(group.all_gather_object(random.random()))) == RANKS


def test_backward_mean_weighs_micro_batches_and_idle_ranks():
    model = nn.Linear(4, 3).to(DEVICE, torch.double)
    plain, data = copy.deepcopy(model), batches(4, sizes=(7, 1))
    expected = classify(plain, [torch.cat(parts) for parts in zip(*data, strict=True)])
    expected.backward()
    wrapped = lockstep.DistributedDataParallel(model)
    first, last = ([own_rows(each) for each in batch] for batch in data)
    with wrapped.no_sync():
        wrapped.backward_mean(classify(wrapped, first), len(first[0]))
    loss = wrapped.backward_mean(classify(wrapped, last) if RANK == 0 else None, len(last[0]))
    assert_same(model.weight.grad, plain.weight.grad)
    assert loss.item() == pytest.approx(expected.item())


def test_require_backward_grad_sync_keeps_gradients_local():
    wrapped = lockstep.DistributedDataParallel(nn.Linear(1, 1, bias=False).to(DEVICE))
    x = torch.full((1, 1), float(RANK), device=DEVICE)
    wrapped.require_backward_grad_sync = False
    wrapped(x).backward()
    assert wrapped.module.weight.grad.item() == RANK
    wrapped.require_backward_grad_sync = True
    wrapped(x).backward()
    assert wrapped.module.weight.grad.item() == RANKS - 1


def test_a_loss_over_gathered_rows_and_a_synchronized_teacher():
    model, teacher, ((x, _),) = cnn(), cnn(), batches(2, 4, 4, sizes=[2 * RANKS])
    plain = copy.deepcopy(model)
    (plain(x) @ copy.deepcopy(teacher)(x).detach().T).logsumexp(1).mean().backward()
    wrapped = lockstep.DistributedDataParallel(model)
    lockstep.synchronize_batch_norm(teacher)
    with torch.no_grad():
        targets = torch.cat(group.all_gather(teacher(own_rows(x))))
    rows = group.gather_with_gradient(wrapped(own_rows(x)))
    (rows @ targets.T).logsumexp(1).mean().backward()
    assert_same(model[0].weight.grad, plain[0].weight.grad)


def test_the_collectives():
    own = torch.tensor([RANK + 1.0], device=DEVICE)
    total, largest, last = own.clone(), own.clone(), own.clone()
    group.all_reduce(total)
    group.all_reduce(largest, "max")
    group.broadcast(last, RANKS - 1)
    assert [total, largest, last] == [RANKS * (RANKS + 1) / 2, RANKS, RANKS]
    assert group.sum_with_gradient(own) == total
    assert [len(each) for each in group.all_gather(own.repeat(RANK))] == list(range(RANKS))
    assert group.any(RANK == 1) and not group.any(False)


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="splits each batch"):
        lockstep.DataLoader(dataset(), sampler=DistributedSampler(dataset(), RANKS, RANK))
    with pytest.raises(ValueError, match="other samples on rank 1.*torch.manual_seed"):
        lockstep.DataLoader(TensorDataset(torch.full((4, 1), RANK)))
    with pytest.raises(ValueError, match="Build the same model"):
        lockstep.DistributedDataParallel(nn.Linear(1, 1 + RANK).to(DEVICE))
    with pytest.raises(NotImplementedError, match="backward_mean"):
        lockstep.DistributedDataParallel(cnn()).join()


def test_an_empty_share_has_no_samples_whatever_collates_it():
    samples = [(torch.ones(2, 2), {"id": 1})]
    ((images, targets),) = lockstep.DataLoader(samples, 4, collate_fn=lambda b: (*zip(*b),))  # noqa: B905
    assert len(images) == len(targets) == (RANK == 0)
    (steps,) = lockstep.DataLoader([torch.ones(5)], 4, collate_fn=nn.utils.rnn.pad_sequence)
    assert steps.shape == (5, RANK == 0)


def test_a_loop_inside_a_loop_over_one_loader_is_refused():
    loader = lockstep.DataLoader(dataset(), 4)
    with pytest.raises(RuntimeError, match="Make a second"):
        for _ in loader:
            list(loader)


def test_checkpoints_keep_extra_state_and_rates_from_numpy(folder):
    class Net(nn.Linear):
        count = 0

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, count):
            self.count = count

    model = Net(1, 1).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), numpy.float64(0.5))
    checkpoints = lockstep.Checkpoints(folder, model=model, optimizer=optimizer)
    model.count = 7
    checkpoints.save(1)
    model.count = optimizer.param_groups[0]["lr"] = 0
    assert (checkpoints.resume(), model.count, optimizer.param_groups[0]["lr"]) == (1, 7, 0.5)


def test_a_new_head_gets_a_new_optimizer():
    wrapped = lockstep.DistributedDataParallel(cnn())
    data = [[own_rows(each) for each in batches(2, 4, 4, sizes=[6])[0]]]
    train(wrapped, data, optimizer=lockstep.AdamW(wrapped.parameters()))
    wrapped.module[4] = nn.Linear(16, 3).to(DEVICE, torch.double)
    first, second = train(wrapped, data * 2, optimizer=lockstep.AdamW(wrapped.parameters()))
    assert first != second
    wrapped.check_replicas()
