"""Sends Python's backward through the library's engine, which weighs the loss and sees errors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from . import _C


def install(before_backward: Callable[[], None]) -> None:
    variable = torch.autograd.Variable
    if not isinstance(variable._execution_engine, _Engine):
        variable._execution_engine = _Engine(variable._execution_engine, before_backward)


class _Engine:
    def __init__(self, stock: Any, before_backward: Callable[[], None]) -> None:
        self._stock, self._before_backward = stock, before_backward

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def run_backward(
        self,
        tensors: Sequence[Any],
        grad_tensors: Sequence[Any],
        keep_graph: bool,
        create_graph: bool,
        inputs: Sequence[Any] = (),
        allow_unreachable: bool = False,
        accumulate_grad: bool = False,
        **newer: object,
    ) -> Any:
        arguments = (keep_graph, create_graph, inputs, allow_unreachable, accumulate_grad)
        is_nested = torch._C._current_graph_task_id() >= 0
        # torch.compile takes derivatives while it traces, of tensors without values.
        if is_nested or any(type(each) is not torch.Tensor and is_fake(each) for each in tensors):
            return self._stock.run_backward(tensors, grad_tensors, *arguments, **newer)
        if not all(map(torch.is_tensor, (*tensors, *inputs))):
            raise TypeError("lockstep cannot follow a GradientEdge. Pass the tensor itself.")
        if chosen := [name for name, value in newer.items() if value]:
            raise TypeError(f"lockstep's backward has no {chosen[0]}. Leave it out.")
        self._before_backward()
        gradients = _C.run_backward(tensors, grad_tensors, *arguments)
        return None if accumulate_grad else tuple(gradients)
