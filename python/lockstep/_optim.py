"""The optimizer of a sharded model."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from . import _C
from ._group import group
from ._wrapper import Wrapper


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, for the parameters of one wrapped model with any sharding.

    Each rank keeps the state of its own slices. 16-bit weights get fp32 masters, and all ranks skip
    a step whose gradient is not finite. `clip_norm` does what `clip_grad_norm_` does.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        clip_norm: float | None = None,
    ) -> None:
        # PyTorch's class checks the values, and its defaults let it load this one's `state_dict`.
        stock = torch.optim.AdamW([torch.empty(0)], lr, betas, eps, weight_decay, amsgrad)
        self._native: Any = None
        super().__init__(params, stock.defaults)
        groups = [each["params"] for each in self.param_groups]
        self._model = _wrapper_of(next(each for parameters in groups for each in parameters))
        if self._model._attached and self._model._options.sharding == "none":
            self._model._attached.is_permanent = False  # The model may have been given a new head.
        attachment = self._model._attach()
        attachment.is_permanent = True
        self._native = _C.AdamW(attachment.engine, groups, clip_norm)

    @property
    def gradient_norm(self) -> Tensor | None:
        """The norm before clipping, at the last step. It is None without `clip_norm`."""
        return self._native.gradient_norm

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._native is not None:
            self._native.add_param_group(self.param_groups[-1]["params"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Collective."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._configured().step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._native.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Collective. The whole state on the CPU, in PyTorch's format, for any number of ranks."""

        def put(parameter: Tensor, name: str, value: Tensor) -> None:
            self.state[parameter][name] = value.to("cpu", copy=True)

        try:
            self._configured().gather_state(group._native, put)
            return super().state_dict()
        finally:
            self.state.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Each rank takes its slices. It also loads the state of `torch.optim.AdamW`."""
        self._load_groups(state_dict["param_groups"])
        state = {
            parameter: state_dict["state"].get(index, {})
            for own, saved in zip(self.param_groups, state_dict["param_groups"], strict=True)
            for parameter, index in zip(own["params"], saved["params"], strict=True)
        }
        for parameter, values in state.items():
            if "exp_avg" in values and values["exp_avg"].shape != parameter.shape:
                raise ValueError(
                    f"the state is {list(values['exp_avg'].shape)} for a parameter of "
                    f"{list(parameter.shape)}. Load that of the same model and groups."
                )

        def get(parameter: Tensor, name: str) -> Tensor | None:
            value = state[parameter].get(name)
            return None if value is None else torch.as_tensor(value)

        self._configured().scatter_state(get)

    def _saved_groups(self) -> list[dict[str, Any]]:
        return super().state_dict()["param_groups"]

    def _load_groups(self, groups: list[dict[str, Any]]) -> None:
        super().load_state_dict({"state": {}, "param_groups": groups})

    def _configured(self) -> _C.AdamW:
        """Schedulers write to `param_groups`."""
        if any(each.get("maximize") for each in self.param_groups):
            raise ValueError("lockstep.AdamW cannot maximize. Negate the loss.")
        self._native.configure(
            [
                (
                    float(each["lr"]),
                    each["betas"],
                    each["eps"],
                    each["weight_decay"],
                    each["amsgrad"],
                )
                for each in self.param_groups
            ]
        )
        return self._native


def _wrapper_of(parameter: Tensor) -> Wrapper:
    owners = [each for each in Wrapper._all if any(own is parameter for own in each.parameters())]
    if not owners:
        raise ValueError(
            "lockstep.AdamW needs the parameters of a wrapped model. Make the "
            "lockstep.DataParallel or lockstep.DistributedDataParallel first, and keep it."
        )
    # Of nested wrappers, the outermost counts.
    return max(owners, key=lambda each: (len(list(each.modules())), each._attached is not None))
