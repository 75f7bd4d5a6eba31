"""The scans against the formula, written as a loop in double precision."""

import lockstep
import pytest
import torch
from torch import nn
from twins import DEVICE, assert_same

on_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="it needs a compiler for the device")


def formula(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
    def by_channel(x):
        if x.dim() == 2:
            return x[None, :, :, None].expand(len(u), -1, -1, u.shape[2])
        x = x if x.dim() == 4 else x[:, None]
        return x.repeat_interleave(u.shape[1] // x.shape[1], 1)

    d = delta if delta_bias is None else delta + delta_bias[:, None]
    d = nn.functional.softplus(d) if delta_softplus else d
    B, C, h, steps = by_channel(B), by_channel(C), 0, []
    for t in range(u.shape[2]):
        h = (d[:, :, t, None] * A).exp() * h + (d * u)[:, :, t, None] * B[..., t]
        steps.append((C[..., t] * h).sum(2))
    y = torch.stack(steps, 2) + (0 if D is None else D[:, None] * u)
    return y if z is None else y * z * z.sigmoid(), h


def inputs(batch=2, channels=12, length=37, states=3, of_b=(3,), of_c=(3,), has_all=True):
    def coefficients(groups):
        return torch.randn(
            (channels, states) if groups is None else (batch, *groups, states, length)
        )

    rows = (batch, channels, length)
    tensors = [torch.randn(rows), torch.rand(rows), -torch.rand(channels, states)]
    tensors += [coefficients(of_b), coefficients(of_c)]
    if has_all:
        tensors += [torch.randn(channels), torch.randn(rows), torch.rand(channels)]
    return [each.to(DEVICE).requires_grad_() for each in tensors]


def with_gradients(y, tensors):
    weights = torch.arange(y.numel()).view(y.shape).sin().to(y)
    return [each.double().cpu() for each in (y, *torch.autograd.grad(y, tensors, weights))]


def assert_close_in_norm(found, expected, tolerance=1e-5):
    for one, other in zip(found, expected, strict=True):
        assert one.shape == other.shape
        assert (one - other).norm() <= tolerance * other.norm()


@pytest.mark.parametrize("softplus", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"of_b": (), "of_c": (), "has_all": False},
        {"of_b": None, "of_c": (2,), "length": 5},
        {"channels": 80, "states": 1, "of_b": (2,), "of_c": (2,), "length": 96},
        {"batch": 1, "channels": 8, "states": 20, "of_b": (1,), "of_c": (), "length": 300},
        {"batch": 1, "channels": 3, "states": 1, "length": 1},
    ],
    ids=str,
)
def test_values_gradients_and_the_last_state(shape, softplus):
    ours = inputs(**shape)
    wide = [each.detach().cpu().double().requires_grad_() for each in ours]
    y, last = lockstep.selective_scan_fn(*ours, delta_softplus=softplus, return_last_state=True)
    expected, expected_last = formula(*wide, delta_softplus=softplus)
    assert y.is_contiguous() and not last.requires_grad
    assert_close_in_norm(
        [last.cpu(), *with_gradients(y, ours)], [expected_last, *with_gradients(expected, wide)]
    )


def test_the_dtypes_of_both_variants():
    u, delta, A, B, C, D, _, bias = inputs()
    u, delta = u.bfloat16(), delta.bfloat16()
    wide = [each.double() for each in (u, delta, A, B, C, D)]
    expected, _ = formula(*wide, None, bias.double(), True)
    found = lockstep.vmamba_selective_scan_fn(u, delta, A, B, C, D, bias)
    assert found.dtype == torch.float
    assert_close_in_norm([found], [expected])
    assert lockstep.vmamba_selective_scan_fn(u, delta, A, B, C, oflex=False).dtype == u.dtype
    assert lockstep.selective_scan_fn(u, delta, A, B, C).dtype == u.dtype
    assert_same(lockstep.selective_scan_fn(*wide, None, bias.double(), True), expected)


def test_a_second_derivative():
    def curvature(scan, tensors):
        (slope,) = torch.autograd.grad(scan(*tensors).sum(), tensors[1], create_graph=True)
        return with_gradients(slope, tensors[:5])

    tensors = inputs(length=5, has_all=False)
    assert_close_in_norm(
        curvature(lockstep.selective_scan_fn, tensors),
        curvature(lambda *tensors: formula(*tensors)[0], tensors),
    )


def test_wrong_shapes_are_named():
    u, delta, A, B, C = inputs(has_all=False)
    with pytest.raises(Exception, match=r"C must be \[2, 3, 3, 37\].*and is \[2, 3, 3, 36\]"):
        lockstep.selective_scan_fn(u, delta, A, B, C[..., 1:])
    with pytest.raises(Exception, match="B has 5 groups, which must divide the 12 channels"):
        lockstep.selective_scan_fn(*inputs(of_b=(5,)))


class Sequence(nn.Module):
    @staticmethod
    def inputs(batch):
        return inputs(batch=batch)

    def forward(self, *tensors):
        y, last = lockstep.selective_scan_fn(*tensors, delta_softplus=True, return_last_state=True)
        return y + last.sum(2, keepdim=True)


class Cross(nn.Module):
    @staticmethod
    def inputs(batch):
        maps = [(batch, 3, 7, 8), (4, batch, 3, 7, 8), (32, 2), *[(4, batch, 3, 7, 2)] * 2, 32, 32]
        return [(-torch.rand(shape)).requires_grad_() for shape in maps]

    def forward(self, *tensors):
        return torch.ops.lockstep.cross_scan(*tensors)


@on_cpu
@pytest.mark.parametrize("kind", [Sequence, Cross])
def test_one_compiled_graph_takes_any_batch(kind):
    torch.compiler.reset()
    compiled = torch.compile(kind(), fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, batch in (("default", 5), ("fail_on_recompile", 6)):
        tensors = kind.inputs(batch)
        with torch.compiler.set_stance(stance):
            found = with_gradients(compiled(*tensors), tensors)
        assert_close_in_norm(found, with_gradients(kind()(*tensors), tensors))


@on_cpu
@pytest.mark.parametrize("kind", [Sequence, Cross])
def test_an_exported_program_gives_the_same(kind, tmp_path):
    program = torch.export.export(kind(), tuple(kind.inputs(2)))
    torch.export.save(program, tmp_path / "scan.pt2")
    tensors = kind.inputs(2)
    for each in (torch.export.load(tmp_path / "scan.pt2"), program.run_decompositions()):
        assert "lockstep" in str(each.graph)
        assert_close_in_norm(
            with_gradients(each.module()(*tensors), tensors),
            with_gradients(kind()(*tensors), tensors),
        )
