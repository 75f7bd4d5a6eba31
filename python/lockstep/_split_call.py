"""One forward of a `DataParallel`."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _C, _losses, _transformers
from ._attachment import Attachment
from ._nested import Leaves, joined, with_tensors
from ._wrapper import Wrapper

_with_tensors = torch.compiler.disable(with_tensors)


class SplitCall:
    """Of all that it runs, torch.compile sees only the model."""

    def __init__(
        self,
        wrapper: Wrapper,
        attachment: Attachment,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._module, self._attachment = wrapper.module, attachment
        # A dict, since the tuple of the arguments is no list with an entry for each row.
        self._arguments: dict[str, Any] = {"args": dict(enumerate(args)), "kwargs": kwargs}
        self._inputs = Leaves(self._arguments)
        self._has_loss = (
            wrapper._options.scalars == "same"
            and torch.is_tensor(kwargs.get("labels"))
            and _transformers.is_pretrained(self._module)
        )
        self._results: list[Any] = []
        # The positions of the outputs that are means, which go to the library as sums by row.
        self._means: list[int] = []

    @torch.compiler.disable(recursive=False)
    def run(self) -> Any:
        engine, inputs = self._attachment.engine, self._inputs
        assert isinstance(engine, _C.DataParallel)
        lengths = inputs.lengths_of_lists
        if inputs.is_ragged:
            lengths = [*lengths, *(size for each in inputs.tensors for size in each.shape)]
        return self._join(engine.run_on_rows(inputs.tensors, inputs.numbers, lengths, self._body))

    @torch.compiler.disable(recursive=False)
    def _body(self, rows: list[Tensor]) -> tuple[list[Tensor], list[float], list[int]]:
        own = _with_tensors(self._arguments, rows)
        if self._results:
            return self._try_out(own)
        undo = self._watch_losses() if self._has_loss else None
        try:
            return self._take(self._module(*own["args"].values(), **own["kwargs"]), own)
        except Exception as error:
            self._explain(error, rows)
            raise
        finally:
            if undo:
                undo()

    @torch.compiler.disable
    def _watch_losses(self) -> Callable[[], None]:
        stack = contextlib.ExitStack()
        stack.enter_context(_losses.watching())
        return torch.compiler.disable(stack.close)

    @torch.compiler.disable
    def _try_out(self, own: dict[str, Any]) -> tuple[list[Tensor], list[float], list[int]]:
        """The library runs the model again to see how the outputs depend on the rows."""
        attributes = [(vars(each), dict(vars(each))) for each in self._module.modules()]
        try:
            with _losses.watching() if self._has_loss else contextlib.nullcontext():
                return self._take(self._module(*own["args"].values(), **own["kwargs"]), own)
        finally:
            for now, before in attributes:
                now.clear()
                now.update(before)

    @torch.compiler.disable
    def _take(
        self, result: Any, own: dict[str, Any]
    ) -> tuple[list[Tensor], list[float], list[int]]:
        self._attachment.root.refresh()
        outputs, means = Leaves(result), []
        for at, loss in enumerate(outputs.tensors[:] if self._has_loss else ()):
            if (count := _losses.divisor_of(loss)) is not None:
                rows = len(own["kwargs"]["labels"])
                part = count.to(torch.promote_types(loss.dtype, torch.float)) / rows
                # A mean over no labels is NaN.
                outputs.tensors[at] = (loss.where(count > 0, 0) * part).expand(rows)
                outputs.tensors.append(part.expand(rows))
                means.append(at)
        if not self._results:
            self._results, self._means = [result], means
        return outputs.tensors, outputs.numbers, outputs.lengths_of_all_lists

    @torch.compiler.disable
    def _explain(self, error: Exception, rows: list[Tensor]) -> None:
        cuts = [
            f"{list(whole.shape)} to {list(own.shape)}"
            for whole, own in zip(self._inputs.tensors, rows, strict=True)
            if whole.shape != own.shape
        ]
        if cuts and hasattr(error, "add_note"):
            error.add_note(
                f"lockstep.DataParallel has cut this rank's inputs from {', '.join(cuts[:6])}. If "
                "one of those is not a batch of rows, give it a first dimension of 1, or use "
                "lockstep.DistributedDataParallel, which cuts nothing."
            )

    @torch.compiler.disable
    def _join(self, outputs: list[Tensor]) -> Any:
        for at in reversed(self._means):
            outputs[at] = outputs[at].sum() / outputs.pop().sum()
        return joined(self._results[0], outputs)
