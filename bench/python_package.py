"""Steps through the Python package, beside PyTorch's DDP on the same Python models."""

import shutil
import sys

import inputs
from measure import HERE, Rounds, Setup, ours, peer, table, times
from steps import RANKS, require_same_losses

# The title, the batch of a rank, and the steps of a timed block.
MODELS = {
    "mlp-small": ("MLP 0.5 M", 32, 200),
    "resnet18": ("ResNet-18, 64²", 32, 3),
    "transformer": ("Transformer 3 M, 64 tokens", 8, 8),
}
FORMS = {
    "`DataParallel`": ["whole"],
    "`DistributedDataParallel`": ["shares"],
    "the same with `lockstep.AdamW`, sharded": ["shares", "sharded"],
}


def python_steps(setup: Setup) -> str:
    rows = []
    for name, (title, batch, steps) in MODELS.items():
        job = name, inputs.classifier(setup.scratch, name, batch, RANKS), steps
        script = sys.executable, HERE / "python_step.py", *job
        peers = {"PyTorch DDP": peer(RANKS, "step", *job)}
        if setup.compiles and shutil.which("g++"):
            peers["with torch.compile"] = [*peers["PyTorch DDP"], "compile"]
        sides = {form: ours(RANKS, *script, *flags) for form, flags in FORMS.items()}
        r = Rounds(setup.rounds, False, **peers, **sides)
        # DDP's BatchNorm sees only one rank's rows, so its loss is another.
        compared = [*sides, *([] if name == "resnet18" else peers)]
        require_same_losses(title, [r.median(side, "loss") for side in compared])
        best = min(r.median(side, "step_ms") for side in peers)
        row = {"ms a step": title} | {side: r.show(side, "step_ms") for side in peers}
        for form in FORMS:
            row[form] = f"{r.show(form, 'step_ms')}, {times(best / r.median(form, 'step_ms'))}"
        rows.append(row)
    return table(rows)
