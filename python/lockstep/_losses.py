"""Finds out what a model's own loss was divided by, so that the ranks' losses can be weighed.

transformers' models take a mean over the labels that they do not ignore, and each family shifts and
masks those in its own way. Watching the call of the loss function covers them all.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

# Each mean that has been computed under `watching`, with its divisor.
_means: list[tuple[Tensor, Tensor]] = []


def _count_labels(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    *_: object,
    **__: object,
) -> Tensor:
    if target.is_floating_point():
        return input.new_full((), input.numel() // input.shape[min(1, input.dim() - 1)], dtype=int)
    counts = target != ignore_index
    return counts.sum() if weight is None else (weight[target * counts] * counts).sum()


def _count_elements(input: Tensor, target: Tensor, *_: object, **__: object) -> Tensor:
    return input.new_full((), torch.broadcast_shapes(input.shape, target.shape).numel(), dtype=int)


def _watched(stock: Callable[..., Tensor], count: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @torch.compiler.disable
    def function(*args: Any, **kwargs: Any) -> Tensor:
        loss = stock(*args, **kwargs)
        # More arguments than these by position would be the reduction's.
        is_plain = len(args) <= 3 and {"size_average", "reduce"}.isdisjoint(kwargs)
        is_plain &= count is _count_labels or kwargs.get("weight") is None
        if is_plain and kwargs.get("reduction", "mean") == "mean":
            _means.append((loss, count(*args, **kwargs)))
        return loss

    return function


_WATCHED = {
    name: _watched(getattr(nn.functional, name), count)
    for name, count in {
        "cross_entropy": _count_labels,
        "binary_cross_entropy_with_logits": _count_elements,
        "mse_loss": _count_elements,
    }.items()
}


@contextlib.contextmanager
def watching() -> Iterator[None]:
    functions = vars(nn.functional)
    before = {name: functions[name] for name in _WATCHED}
    functions.update(_WATCHED)
    try:
        yield
    finally:
        functions.update(before)
        _means.clear()


def divisor_of(tensor: Tensor) -> Tensor | None:
    """If the tensor is one of those means, and nothing has been added to it since."""
    is_unchanged = tensor.is_inference() or tensor._version == 0
    return next((count for loss, count in _means if loss is tensor and is_unchanged), None)
