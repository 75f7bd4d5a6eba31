"""Leads BatchNorm's calls to the kernel that takes their statistics over all ranks."""

import torch
from torch import Tensor, nn

from . import _C
from ._group import group
from ._layers import make_layers

_stock_batch_norm = nn.functional.batch_norm


def synchronize_batch_norm(model: nn.Module) -> None:
    """For a model that is not wrapped, such as a teacher, and gets this rank's share of a batch.

    Call it once the model is on its device. Forward is then collective in training mode.
    """
    prepare(model)
    _C.synchronize_batch_norm(group._native, make_layers(model)[model])


def prepare(model: nn.Module) -> None:
    for module in model.modules():
        if getattr(module, "running_mean", None) is not None:
            nn.functional.batch_norm = batch_norm
        elif isinstance(module, nn.modules.batchnorm._BatchNorm):
            nn.functional.batch_norm = batch_norm
            # Such a layer is known by a tag on its weight. Python's first hook of this kind would
            # replace the tag, while later ones only join a dict.
            if module.weight is not None and module.weight.requires_grad:
                module.weight.register_post_accumulate_grad_hook(id).remove()


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this very test)
        if training:
            return _in_training(input, running_mean, running_var, weight, bias, momentum, eps)
    return _stock_batch_norm(
        input, running_mean, running_var, weight, bias, training, momentum, eps
    )


# torch.compile would replace the operator with arithmetic on this rank's rows.
@torch.compiler.disable
def _in_training(
    input: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    key = weight if mean is None else mean
    if type(key) not in (Tensor, nn.Parameter) or not _C.is_synchronized_now(key):
        return _stock_batch_norm(input, mean, variance, weight, bias, True, momentum, eps)
    # The stock function refuses one value a channel, which may be all that this rank has.
    uses_cudnn = torch.backends.cudnn.enabled
    return torch.batch_norm(input, weight, bias, mean, variance, True, momentum, eps, uses_cudnn)
