"""Parts of a step, each by itself."""

import sys

import inputs
from measure import HERE, Command, Rounds, Setup, number, peer, run, table, times


def all_reduce(setup: Setup) -> str:
    # The program times MPI's own all-reduce too.
    under_mpi: Command = ["mpirun", "-np", 2, "--bind-to", "none", "bench-all-reduce"]
    r = Rounds(setup.rounds, ours=under_mpi, peer=peer(2, "all-reduce"))
    rows = []
    for title, size in [("4 KiB", 4), ("1 MiB", 1024), ("25 MiB", 25 * 1024)]:
        time = r.median("ours", f"lockstep_{size}")
        rows.append(
            {
                "µs": title,
                "lockstep": r.show("ours", f"lockstep_{size}", 1000),
                "MPI_Allreduce": r.show("ours", f"mpi_{size}", 1000),
                "ratio to MPI": times(r.median("ours", f"mpi_{size}") / time),
                "Gloo": r.show("peer", f"gloo_{size}", 1000),
                "ratio to Gloo": times(r.median("peer", f"gloo_{size}") / time),
                "one memcpy": number(1000 * r.median("ours", f"copy_{size}")),
            }
        )
    return table(rows)


def scan(_: Setup) -> str:
    figures = run(["bench-scan"])
    rows = []
    for states in (1, 16):
        fused, plain = figures[f"fused_ms_{states}"], figures[f"reference_ms_{states}"]
        rows.append(
            {
                "state size": states,
                "fused, ms": number(fused),
                "reference, ms": number(plain) if plain else "not run",
                "ratio": times(plain / fused) if plain else "",
                "GB/s": number(figures[f"gb_per_s_{states}"]),
                "GB/s of a plain copy": number(figures["copy_gb_per_s"]),
            }
        )
    return table(rows)


def loader(setup: Setup) -> str:
    folder = inputs.photographs(setup.scratch / "photographs")
    r = Rounds(
        setup.rounds,
        ours=["bench-loader", folder],
        peer=[sys.executable, HERE / "peer.py", "loader", folder],
    )
    rows = [
        {
            "augment": name,
            "lockstep, images/s": r.show("ours", name),
            "torchvision and timm": r.show("peer", name),
            "ratio": times(r.median("ours", name) / r.median("peer", name)),
            "peak RSS, MiB": number(r.median("ours", f"peak_mib_after_{name}")),
        }
        for name in ("none", "basic", "imagenet")
    ]
    million = inputs.million_files(setup.scratch / "million")
    seconds = run(["bench-loader", million, "list-only"])["listing_ms"] / 1000
    return (
        f"{table(rows)}\nListing 1,000 folders of 1,000 files takes {seconds:.1f} s, "
        "once they are in the cache.\n"
    )
