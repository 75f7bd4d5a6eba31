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


def steps(setup: Setup) -> str:
    rows = []
    for name, (title, _, _) in MODELS.items():
        job = job_of(setup, name)
        sides = {"ours": ours(RANKS, "bench-step", *job), "peer": peer(RANKS, "step", *job)}
        # For VMamba it would have to unroll the scan's 3,136 steps.
        compiles = setup.compiles and name != "vmamba" and shutil.which("g++")
        if compiles:
            sides["compiled"] = peer(RANKS, "step", *job, "compile")
        r = Rounds(setup.rounds, False, **sides)
        step, theirs = r.median("ours", "step_ms"), r.median("peer", "step_ms")
        alone = r.median("ours", "alone_ms")
        losses = r.median("ours", "loss"), r.median("peer", "loss")
        if not math.isclose(*losses, rel_tol=2e-2 if GPUS else 2e-3):
            raise SystemExit(f"{title}: the two sides end at different losses, {losses}.")
        setup.ratios[title] = (theirs / step, theirs / alone)
        rows.append(
            {
                "ms a step": title,
                "lockstep": r.show("ours", "step_ms"),
                "PyTorch DDP": r.show("peer", "step_ms"),
                "ratio": times(theirs / step),
                "with torch.compile": r.show("compiled", "step_ms") if compiles else "not run",
                "forward and backward alone": f"{number(alone)} (step: {step / alone:.2f}×)",
                "watch": f"{r.median('ours', 'watch_ms') / step:.2%}",
                "last loss": f"{losses[0]:.4f}, {losses[1]:.4f}",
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
