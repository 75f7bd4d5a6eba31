"""What scripts do with a wrapped model."""

import copy
import dataclasses
import pickle
import random

import lockstep
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import (
    DEVICE,
    RANK,
    RANKS,
    assert_same,
    assert_trains_alike,
    batches,
    classify,
    cnn,
    train,
)

on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="it needs a compiler for the device")


def test_a_scheduler_clipping_and_accumulation():
    def loop(model):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=5)
        norms = []
        for one, other in zip(data, data[1:], strict=False):
            with getattr(model, "no_sync", torch.enable_grad)():
                classify(model, one).backward()
            classify(model, other).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            optimizer.step()
            scheduler.step()
            model.zero_grad()
        return norms

    data = batches(2, 4, 4)
    assert_trains_alike(cnn(), loop)


def test_a_grad_scaler_skips_its_first_overflows():
    def loop(model):
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**24, backoff_factor=2.0**-5)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for batch in data:
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, torch.float16):
                loss = classify(model, batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 2.0**20
        return scaler.get_scale()

    data = batches(8, sizes=[6] * 5, dtype=torch.float)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)).to(DEVICE)
    assert_trains_alike(model, loop, tolerance=2e-3)


@on_cpu
@pytest.mark.parametrize("is_outside", [False, True])
def test_compiling_keeps_batch_norm_synchronized(is_outside):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = cnn()

        def forward(self, x):
            return self.layers[4](self.layers[1](self.layers[0](x)).tanh().flatten(1)).sin()

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def wrap(model):
        if is_outside:
            return torch.compile(lockstep.DataParallel(model), backend=backend)
        return lockstep.DataParallel(torch.compile(model, backend=backend))

    torch.compiler.reset()
    data, graphs = batches(2, 4, 4, sizes=(6, 7, 9)), []
    assert_trains_alike(Net(), lambda model: train(model, data), wrap)
    assert graphs


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_a_part_with_batch_norm(is_reentrant):
    class Net(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=is_reentrant)

    data = batches(2, 4, 4)
    model = Net(nn.Conv2d(2, 2, 1), cnn()).to(DEVICE, torch.double)
    assert_trains_alike(model, lambda model: train(model, data))


def test_hooks_that_come_later_see_the_whole_gradient():
    def loop(model):
        seen = []
        train(model, data[:1])
        for each in model.parameters():
            each.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
        weight = list(model.parameters())[-2]
        weight.register_post_accumulate_grad_hook(lambda own: seen.append(own.grad.clone()))
        list(model.parameters())[2].register_post_accumulate_grad_hook(lambda own: None)
        train(model, data)
        assert len(seen) == len(data)
        return seen

    data, model = batches(2, 4, 4), cnn()
    model[1] = nn.BatchNorm2d(4, track_running_stats=False).to(DEVICE, torch.double)
    assert_trains_alike(model, loop)


def test_a_backward_that_throws_can_be_repeated():
    def loop(model):
        def fail(gradient):
            raise KeyError("from a hook")

        def watch(module, inputs, output):
            output.register_hook(fail)

        hook = getattr(model, "module", model)[0].register_forward_hook(watch)
        with pytest.raises(KeyError, match="from a hook"):
            classify(model, data[0]).backward()
        hook.remove()
        return train(model, data)

    data = batches(2, 4, 4)
    assert_trains_alike(cnn(), loop)


def test_autograd_grad_gives_the_gradient_of_the_whole_batch():
    model, (batch,) = cnn(), batches(2, 4, 4, sizes=[7])
    plain, wrapped = copy.deepcopy(model), lockstep.DataParallel(model)
    assert_same(
        torch.autograd.grad(classify(wrapped, batch), model.parameters()),
        torch.autograd.grad(classify(plain, batch), plain.parameters()),
    )


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_a_model_of_its_own(clone):
    def loop(model):
        train(model, data)
        other = clone(model)
        return train(other, data), train(model, data[:1]), list(other.parameters())

    data = batches(2, 4, 4)
    assert_trains_alike(cnn(), loop)


def test_the_model_is_moved_cast_and_given_a_new_head_after_wrapping():
    def loop(model):
        model.to(DEVICE)
        train(model, data)
        model.float().double()
        train(model, data)
        getattr(model, "module", model)[4] = copy.deepcopy(head)
        return train(model, data)

    data, head = batches(2, 4, 4), nn.Linear(16, 3).to(DEVICE, torch.double)
    plain, model = (copy.deepcopy(each).cpu() for each in [cnn()] * 2)
    assert_same(loop(lockstep.DataParallel(model)), loop(plain), 1e-6)
    assert_same(model.state_dict(), plain.state_dict(), 1e-6)


def test_a_model_may_be_wrapped_again_and_twice():
    def loop(model):
        wrap = lockstep.DataParallel if hasattr(model, "module") else nn.Sequential
        inner = getattr(model, "module", model)
        return [train(each, data) for each in (model, wrap(inner), model, wrap(model))]

    data = batches(2, 4, 4)
    assert_trains_alike(cnn(), loop)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="PyTorch has dropped TorchScript")
def test_a_scripted_model():
    data, model = batches(2, 4, 4, sizes=(6, 7, 3, 6, 6)), cnn()
    plain, scripted = copy.deepcopy(model), torch.jit.script(model)
    assert_same(train(lockstep.DataParallel(scripted), data), train(plain, data))
    assert_same(scripted.state_dict(), plain.state_dict())


def test_containers_keep_their_types():
    @dataclasses.dataclass(frozen=True)
    class Pair:
        rows: torch.Tensor
        note: object

    class Net(nn.Linear):
        def forward(self, pair, *, mask, scale):
            return Pair(super().forward(pair.rows * mask) * scale, [pair.note, torch.Generator()])

    model, x = Net(2, 2).to(DEVICE), torch.randn(7, 2)
    out = lockstep.DataParallel(model)(Pair(x, "kept"), mask=torch.ones(1, 2), scale=2)
    assert_same(out.rows, nn.Linear.forward(model, x.to(DEVICE)) * 2, 1e-6)
    assert out.note[0] == "kept"
    with pytest.raises(TypeError, match="cannot join the ranks' Generator"):
        out.note[1].seed()


def test_a_list_for_each_row_is_not_cut_short():
    class Net(nn.Linear):
        def forward(self, x, names):
            return super().forward(x) * torch.tensor([[len(name)] for name in names]).to(x)

    model, x, names = Net(2, 2).to(DEVICE), torch.randn(6, 2).to(DEVICE), list("abcde") + ["fg"]
    assert_same(lockstep.DataParallel(model)(x, names), model(x, names))


def test_dropout_differs_between_rows_and_leaves_the_generators_alike():
    model = lockstep.DataParallel(nn.Sequential(nn.Linear(1, 64), nn.Dropout()).to(DEVICE))
    assert len(model(torch.ones(6, 1)).eq(0).cpu().unique(dim=0)) == 6
    assert len(set(lockstep.group.all_gather_object((torch.rand(()).item(), random.random())))) == 1


def test_a_buffer_that_is_reassigned_from_own_rows_stops_the_job():
    class Net(nn.Linear):
        def forward(self, x):
            self.centre = x.mean(0)
            return super().forward(x)

    model = Net(2, 3)
    model.register_buffer("centre", torch.zeros(2))
    with pytest.raises(Exception, match='buffer "centre" has changed.*to False'):
        train(lockstep.DataParallel(model.to(DEVICE, torch.double)), batches(2, sizes=[6] * 3))


@on_cpu
def test_mistakes_name_their_remedies():
    class Mean(nn.Linear):
        def forward(self, x):
            return super().forward(x).mean()

    model, x = Mean(2, 1), torch.randn(7, 2)
    with pytest.raises(Exception, match='DataParallel at .*idioms.py.*scalars="mean"'):
        lockstep.DataParallel(model)(x)
    assert_same(lockstep.DataParallel(model, scalars="mean")(x), model(x), 1e-6)
    with pytest.raises(Exception, match="another batch on rank 1.*default_rng"):
        lockstep.DataParallel(nn.Linear(2, 1))(x + RANK)
    with pytest.raises(ValueError, match="Choose one of 'none', 'optimizer', 'full'"):
        lockstep.DataParallel(model, sharding="zero3")
    with pytest.raises(ValueError, match="Run the model once"):
        lockstep.DataParallel(nn.LazyLinear(1))(x)


@pytest.mark.parametrize(
    ("forward", "complaint"),
    [
        (lambda x: x @ x.T, "cannot join output 0"),
        (lambda x: torch.stack([x, 2 * x]), "cannot join output 0"),
        (lambda x: [{"boxes": row[:0]} for row in x], "a list with an entry for each row"),
    ],
)
def test_an_output_that_only_looks_like_rows_is_refused(forward, complaint):
    model = nn.Linear(3, 3).to(DEVICE)
    model.forward = forward
    with pytest.raises(ValueError, match=complaint):
        lockstep.DataParallel(model)(torch.randn(2 * RANKS, 3))


@pytest.mark.parametrize("resets", [False, True])
def test_a_square_output_of_a_model_with_a_state_is_joined(resets):
    class Net(nn.Linear):
        state = torch.zeros(1)

        def forward(self, x):
            if self.state.dim() == 1 or (resets and len(self.state) != len(x)):
                self.state = torch.zeros_like(x)
            self.state = super().forward(x).detach() + self.state
            return [self.state, -self.state]

    model, x = Net(2, 2).to(DEVICE), torch.randn(2 * RANKS, 2).to(DEVICE)
    plain, wrapped = copy.deepcopy(model), lockstep.DataParallel(model)
    assert_same([wrapped(x), wrapped(x)], [plain(x), plain(x)], 1e-6)


def test_sequences_of_several_lengths_are_not_cut():
    class Net(nn.GRU):
        def forward(self, x):
            return super().forward(pack(x) if isinstance(x, list) else x)[1][0]

    model, pack = Net(2, 3).to(DEVICE), nn.utils.rnn.pack_sequence
    sequences = [torch.randn(length, 2).to(DEVICE) for length in (6, 4, 2)]
    for x in sequences, pack(sequences):
        assert_same(lockstep.DataParallel(model)(x), model(x), 1e-6)


def test_errors_from_a_wrong_use_say_what_happened():
    model, x = lockstep.DataParallel(nn.Bilinear(6, 6, 1).to(DEVICE)), torch.randn(6, 6).to(DEVICE)
    with pytest.raises(RuntimeError, match="cannot take batched gradients"):
        torch.autograd.functional.jacobian(lambda x: model(x, x), x, vectorize=True)
    model.module.forward = torch.matmul
    with pytest.raises(RuntimeError, match=r"has cut this rank's inputs from \[6, 6\] to"):
        model(x, x)
