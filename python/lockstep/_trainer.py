"""Puts a wrapped model under the Trainer of transformers, and so under those of TRL."""

from typing import Any

import torch

from ._group import group
from ._optim import AdamW
from ._wrapper import Wrapper

# The Trainer has no public way to leave these to a sharded model.
_REPLACED = ("_clip_grad_norm", "_get_grad_norm", "_save_optimizer_and_scheduler")


def prepare(model: Wrapper, trainer: Any) -> None:
    if trainer.model is not model.module:
        raise ValueError("the Trainer has another model. Wrap trainer.model.")
    if trainer.args.world_size != group.size:
        raise ValueError(
            f"the Trainer sees {trainer.args.world_size} of the {group.size} ranks, so it would "
            'not split the data. On the CPU, give it use_cpu=True and ddp_backend="gloo".'
        )
    # This adds the Trainer's autocast, which it leaves out for a model that is wrapped already.
    trainer.accelerator.prepare_model(model.module, device_placement=False, evaluation_mode=True)
    trainer.model_wrapped = model
    if model._options.sharding == "none":
        return
    if not all(hasattr(trainer, name) for name in _REPLACED):
        raise RuntimeError("lockstep cannot shard under this Trainer. Use transformers 5.17.")
    _use_sharded_optimizer(trainer)
    _save_on_all_ranks(model, trainer)


def _use_sharded_optimizer(trainer: Any) -> None:
    args = trainer.args
    has_own = trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None
    if has_own or args.optim not in ("adamw_torch", "adamw_torch_fused") or args.fp16:
        raise ValueError(
            "a sharded model trains with AdamW, in fp32 or bf16. Leave the Trainer's optimizer at "
            "its default, and turn fp16 off."
        )
    options = {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "clip_norm": args.max_grad_norm or float("inf"),
    }
    trainer.optimizer_cls_and_kwargs = AdamW, options
    # The Trainer asks for the norm before the step, which computes it, and logs it afterwards.
    norm = torch.zeros((), device=group.device)

    def note_norm(optimizer: AdamW, *_: object) -> None:
        if optimizer.gradient_norm is not None:
            norm.copy_(optimizer.gradient_norm)

    trainer.create_optimizer().register_step_post_hook(note_norm)
    trainer._clip_grad_norm = trainer._get_grad_norm = lambda *_, **__: norm


def _save_on_all_ranks(model: Wrapper, trainer: Any) -> None:
    """The Trainer would gather the weights and the optimizer's state on one rank alone."""
    save_optimizer = trainer._save_optimizer_and_scheduler

    def save_optimizer_together(folder: str) -> None:
        if not trainer.args.should_save:
            trainer.optimizer.state_dict()
        save_optimizer(folder)

    def save_model(output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = output_dir or trainer.args.output_dir
        model.save_pretrained(folder)
        if trainer.args.should_save and trainer.processing_class is not None:
            trainer.processing_class.save_pretrained(folder)

    trainer._save_optimizer_and_scheduler = save_optimizer_together
    trainer.save_model = save_model
