"""VMamba-T against lockstep's first release, which is built from the repository's history."""

import math
import shutil
import subprocess
from pathlib import Path

import inputs
from measure import BUILD, HERE, Rounds, Setup, ours, table, times

COMMIT = "2e4328f"


def build_release() -> Path:
    """Its benchmark target, with today's source in place of its own. Later calls reuse it."""
    source = BUILD / "release"
    if not source.exists():
        git = ["git", "-C", str(HERE.parent), "archive", "--prefix=release/", COMMIT]
        archive = subprocess.run(git, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", BUILD], input=archive, check=True)
    shutil.copy2(HERE / "vmamba.cpp", source / "bench/step.cpp")
    shutil.copy2(HERE / "timing.h", source / "bench/timing.h")
    for arguments in (
        ["-B", "build", "-G", "Ninja", "-DLOCKSTEP_TRAINER=OFF"],
        ["--build", "build", "--parallel", "2", "--target", "bench-step"],
    ):
        subprocess.run(["cmake", *arguments], cwd=source, check=True, stdout=subprocess.DEVNULL)
    return source / "build/bin/bench-step"


def release(setup: Setup) -> str:
    program = build_release()
    folder = inputs.classifier(setup.scratch, "vmamba", 4, 2)
    rows = []
    for dtype, tolerance in (("fp32", 2e-3), ("bf16", 2e-2)):
        r = Rounds(
            setup.rounds,
            now=ours(2, "bench-vmamba", folder, dtype),
            then=ours(2, program, folder, dtype),
        )
        losses = r.median("now", "loss"), r.median("then", "loss")
        if not math.isclose(*losses, rel_tol=tolerance):
            raise SystemExit(f"In {dtype} the two versions end at different losses, {losses}.")
        rows.append(
            {
                "VMamba-T, 4 images a rank": dtype,
                "ms a step": r.show("now", "step_ms"),
                f"with commit {COMMIT}": r.show("then", "step_ms"),
                "ratio": times(r.median("then", "step_ms") / r.median("now", "step_ms")),
                "last loss": f"{losses[0]:.4f}, {losses[1]:.4f}",
            }
        )
    return table(rows)
