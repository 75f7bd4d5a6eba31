"""Whole training steps: their time, their memory, and the time to the first."""

import math
import shutil

import inputs
import torch
from measure import Rounds, Setup, number, ours, peer, run, table, times

GPUS = torch.cuda.device_count()
RANKS = GPUS or 2
# The title, the batch of a rank, and the steps of a timed block.
MODELS = {
    "mlp-small": ("MLP 0.5 M", 32, 100),
    "mlp-large": ("MLP 5 M", 32, 15),
    "resnet18": ("ResNet-18, 64²", 32, 20 if GPUS else 1),
    "vmamba": ("VMamba-T, 224²", 16 if GPUS else 2, 1),
}


def job_of(setup: Setup, name: str, batch: int = 0) -> list[object]:
    """The arguments that bench-step and the peer have in common."""
    _, usual_batch, steps_per_block = MODELS[name]
    folder = inputs.classifier(setup.scratch, name, batch or usual_batch, RANKS)
    return [name, folder, steps_per_block]


def require_same_losses(title: str, losses: list[float]) -> None:
    if not math.isclose(min(losses), max(losses), rel_tol=2e-2 if GPUS else 2e-3):
        raise SystemExit(f"{title}: the sides end at different losses, {losses}.")


def step_row(setup: Setup, title: str, r: Rounds, side: str) -> dict[str, object]:
    """The ratio is against the peer's faster form."""
    forms = [form for form in (side, f"{side}_compiled") if form in r.runs[0]]
    step, alone = r.median("ours", "step_ms"), r.median("ours", "alone_ms")
    theirs = min(r.median(form, "step_ms") for form in forms)
    losses = [r.median(form, "loss") for form in ("ours", *forms)]
    require_same_losses(title, losses)
    setup.ratios[title] = (theirs / step, theirs / alone)
    return {
        "ms a step": title,
        "lockstep": r.show("ours", "step_ms"),
        "PyTorch DDP": r.show(side, "step_ms"),
        "with torch.compile": r.show(forms[1], "step_ms") if len(forms) > 1 else "not run",
        "ratio": times(theirs / step),
        "forward and backward alone": f"{number(alone)} (step: {step / alone:.2f}×)",
        "watchdog": f"{r.median('ours', 'watch_ms') / step:.2%}",
        "last loss": f"{losses[0]:.4f}, {losses[1]:.4f}",
    }


def steps(setup: Setup) -> str:
    rows = []
    for name, (title, _, _) in MODELS.items():
        job = job_of(setup, name)
        peers = {name: title}
        if name == "vmamba":
            peers["vmamba-kernel"] = "the same, our scan in DDP"
        sides = {"ours": ours(RANKS, "bench-step", *job)}
        for side in peers:
            sides[side] = peer(RANKS, "step", side, *job[1:])
            if setup.compiles and shutil.which("g++"):
                sides[f"{side}_compiled"] = [*sides[side], "compile"]
        r = Rounds(setup.rounds, False, **sides)
        rows += [step_row(setup, heading, r, side) for side, heading in peers.items()]
    return table(rows)


def data_parallel(setup: Setup) -> str:
    rows = []
    for name, (title, _, _) in MODELS.items():
        r = Rounds(
            setup.rounds, False, ours=ours(RANKS, "bench-data-parallel", *job_of(setup, name))
        )
        losses = [r.median("ours", f"{form}_loss") for form in ("whole", "shares")]
        require_same_losses(title, losses)
        rows.append(
            {
                "ms a step": title,
                "`DataParallel`": r.show("ours", "whole_ms"),
                "`DistributedDataParallel`": r.show("ours", "shares_ms"),
                "extra time": f"{r.median('ours', 'ratio') - 1:+.1%}",
            }
        )
    return table(rows)


def footprint(setup: Setup) -> str:
    rows = []
    for title, job, name in [
        ("Peak PSS of a rank, VMamba-T, MiB", job_of(setup, "vmamba"), "pss_mib"),
        ("Launch to first step, MLP 0.5 M, s", [*job_of(setup, "mlp-small")[:2], 1], "first_step"),
    ]:
        r = Rounds(
            setup.rounds,
            name == "pss_mib",
            ours=ours(2, "bench-step", *job, "steps-only"),
            peer=peer(2, "step", *job),
        )
        rows.append(
            {
                "": title,
                "lockstep": r.show("ours", name),
                "PyTorch DDP": r.show("peer", name),
                "ratio": times(r.median("ours", name) / r.median("peer", name)),
            }
        )
    return table(rows)


def recomputation(setup: Setup) -> str:
    jobs = [job_of(setup, "vmamba", batch) for batch in (2, 6)]
    rows = []
    for title, flags in [("plain", []), ("activation checkpointing", ["recompute"])]:
        small, large = (run(ours(1, "bench-step", *j, "steps-only", *flags), True) for j in jobs)
        rows.append(
            {
                "VMamba-T, 224²": title,
                "peak PSS at batch 2, MiB": number(small["pss_mib"]),
                "at batch 6": number(large["pss_mib"]),
                "MiB an image": number((large["pss_mib"] - small["pss_mib"]) / 4),
                "ms a step at batch 6": number(large["step_ms"]),
            }
        )
    return table(rows)
