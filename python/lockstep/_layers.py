"""Shows a tree of modules to the library, and runs the blocks of a fully sharded one."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from . import _C
from ._group import group
from ._nested import Leaves, with_tensors

Blocks = Iterable[type[nn.Module] | str]


def make_layers(model: nn.Module, blocks: Iterable[nn.Module] = ()) -> dict[nn.Module, _C.Layer]:
    """A layer for the model and for each module in it."""
    layers: dict[nn.Module, _C.Layer] = {}
    chosen = set(blocks)

    def add(module: nn.Module) -> _C.Layer:
        if module in layers:
            return layers[module]
        if isinstance(module, torch.jit.ScriptModule):
            return layers.setdefault(module, _C.Layer.of_script(module._c))
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise ValueError(
                f"a {type(module).__name__} has no parameters yet. Run the model once before you "
                "wrap it."
            )
        layers[module] = _C.PythonLayer(
            module,
            [(name, add(child)) for name, child in module._modules.items() if child is not None],
            is_block=module in chosen,
            is_batch_norm=isinstance(module, nn.modules.batchnorm._BatchNorm),
            scales_grad_by_freq=getattr(module, "scale_grad_by_freq", False) is True,
        )
        return layers[module]

    add(model)
    return layers


def find_blocks(model: nn.Module, kinds: Blocks | None) -> list[nn.Module]:
    """The modules of those classes, which by default are the ones that transformers names."""
    if kinds is None:
        named = (getattr(each, "_no_split_modules", None) for each in model.modules())
        kinds = [name for names in named for name in names or ()]
    kinds = [kinds] if isinstance(kinds, str | type) else list(kinds)
    return [
        module
        for module in model.modules()
        if any(base in kinds or base.__name__ in kinds for base in type(module).__mro__)
    ]


def shard_calls(block: nn.Module, layer: _C.Layer) -> None:
    """From now on the block's weights are gathered while it runs, and for its `state_dict`."""
    assert isinstance(layer, _C.PythonLayer)
    if isinstance(block.forward, _GatheringForward):
        block.forward.layer = layer
        return
    block.forward = _GatheringForward(layer, block.forward)
    block._apply = functools.partial(_stay_in_place, block)
    for module in block.modules():
        if module._parameters:
            module.register_state_dict_post_hook(_gather_state)
            module.register_load_state_dict_pre_hook(_take_slices)


class _GatheringForward:
    def __init__(self, layer: _C.PythonLayer, forward: Callable[..., Any]) -> None:
        self.layer, self.__wrapped__ = layer, forward

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = []

        def body() -> list[torch.Tensor]:
            results.append(self.__wrapped__(*args, **kwargs))
            return Leaves(results[0]).tensors

        tensors = self.layer.run_block(body)
        return with_tensors(results[0], tensors)


def _stay_in_place(block: nn.Module, convert: Callable[..., Any], recurse: bool = True) -> Any:
    """Scripts and libraries call `to` on a model that is in the right place already."""
    for each in block.parameters():
        converted = convert(each.new_empty(0))
        if (converted.device, converted.dtype) != (each.device, each.dtype):
            raise ValueError(
                "a fully sharded model cannot be moved or cast. Do that before wrapping."
            )
    return block


def _sliced(module: nn.Module, prefix: str) -> list[tuple[str, nn.Parameter]]:
    own = module.named_parameters(recurse=False, remove_duplicate=False)
    return [(prefix + name, each) for name, each in own if _C.is_sliced(each)]


def _gather_state(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for name, parameter in _sliced(module, prefix):
        state[name] = _C.whole_parameter(group._native, parameter).cpu()


def _take_slices(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, parameter in _sliced(module, prefix):
        # PyTorch goes on to report a wrong shape, or to copy the parameter to itself.
        if name in state and state[name].shape == parameter.shape and state[name] is not parameter:
            _C.write_slice(parameter, state[name])
            state[name] = parameter
