"""A step between two made-up hosts, over a link of limited rate."""

import sys

from measure import HERE, Command, Rounds, Setup, number, table
from steps import job_of

PAYLOAD = 0.956  # what Ethernet, IP and TCP leave of a link's rate
WEIGHTS = [1024 * 10 + 1536 * 1024, 1536 * 1536, 784 * 1536]  # of each bucket, as they leave


def modelled_step(rest: float, backward: float, bytes_per_second: float) -> float:
    """The model of docs/scaling.md, for the buckets of the 5 M MLP on two hosts."""
    # Each layer's backward makes two products, but the first layer's only one.
    work = [2 * WEIGHTS[0], 2 * WEIGHTS[1], WEIGHTS[2]]
    ready = done = 0.0
    for elements, part in zip(WEIGHTS, work, strict=True):
        ready += backward * part / sum(work)
        done = max(done, ready) + 1000 * 4 * elements / (PAYLOAD * bytes_per_second)
    return rest + done


def network(setup: Setup) -> str:
    job = [*job_of(setup, "mlp-large", 1024)[:2], 2]
    rank = " ".join(map(str, [sys.executable, HERE / "peer.py", "step", *job]))
    rank = f"WORLD_SIZE=2 MASTER_ADDR=one MASTER_PORT=29500 {rank}"
    ranks = f"on-host two RANK=1 GLOO_SOCKET_IFNAME=two {rank} & "
    ranks += f"RANK=0 GLOO_SOCKET_IFNAME=one {rank}; wait"
    rows = []
    for megabits in (1000, 4000):
        hosts: Command = ["env", f"RATE={megabits}mbit", "unshare", "-r", "--net", "--mount"]
        hosts = [*hosts, HERE.parent / "tools/two-hosts"]
        step = [*hosts, "mpirun-two-hosts", 1, "-x", "OMP_NUM_THREADS", "bench-step", *job, "none"]
        r = Rounds(
            setup.rounds,
            ours=step,
            peer=[*hosts, "sh", "-c", ranks],
            compressed=[*step, "bf16", "steps-only"],
        )
        time, alone, forward, update, reduce = (
            r.median("ours", f"{name}_ms")
            for name in ("step", "alone", "forward", "optimizer", "reduce")
        )
        compute, backward = alone + update, alone - forward
        model = modelled_step(compute - backward, backward, megabits * 125e3)
        # What the link could carry between each bucket's filling and the end of backward.
        hideable = compute + 1000 * 4 * sum(WEIGHTS) / (PAYLOAD * megabits * 125e3) - model
        rows.append(
            {
                "link, Mbit/s": megabits,
                "lockstep, ms": r.show("ours", "step_ms"),
                "PyTorch DDP": r.show("peer", "step_ms"),
                "compute": number(compute),
                "of it backward": number(backward),
                "reduction alone": number(reduce),
                "backward could hide": number(hideable),
                "hidden": f"**{(compute + reduce - time) / hideable:.0%}**",
                "the model": number(model),
                "with bf16": r.show("compressed", "step_ms"),
            }
        )
    return table(rows)
