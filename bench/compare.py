"""Runs lockstep and Python PyTorch side by side, and writes the tables of docs/performance.md."""

import argparse
import json
import math
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import inputs
import torch
from measure import HERE, Command, Rounds, number, ours, peer, run, table

DOCS = HERE.parent / "docs"
GPUS = torch.cuda.device_count()
RANKS = GPUS or 2
# The title, the batch of a rank, and the steps of a timed block.
MODELS = {
    "mlp-small": ("MLP 0.5 M", 32, 100),
    "mlp-large": ("MLP 5 M", 32, 15),
    "resnet18": ("ResNet-18, 64²", 32, 1 + 19 * bool(GPUS)),
    "vmamba": ("VMamba-T, 224²", 16 if GPUS else 2, 1),
}


class Benchmarks:
    def __init__(self, scratch: Path, arguments: argparse.Namespace) -> None:
        self.scratch, self.rounds, self.compiles = scratch, arguments.rounds, arguments.compile
        self.ratios: dict[str, tuple[float, float]] = {}

    def job(self, name: str, batch: int = 0) -> list[object]:
        _, usual_batch, steps = MODELS[name]
        return [name, inputs.classifier(self.scratch, name, batch or usual_batch, RANKS), steps]

    def steps(self) -> str:
        rows = [
            [
                "ms a step",
                "lockstep",
                "PyTorch DDP",
                "ratio",
                "with torch.compile",
                "forward and backward alone",
                "watch",
                "last loss",
            ]
        ]
        for name, (title, _, _) in MODELS.items():
            job = self.job(name)
            sides = {"ours": ours(RANKS, "bench-step", *job), "peer": peer(RANKS, "step", *job)}
            # It would have to unroll the scan's 3,136 steps.
            if self.compiles and name != "vmamba":
                sides["compiled"] = peer(RANKS, "step", *job, "compile")
            r = Rounds(self.rounds, False, **sides)
            step, theirs, alone = (
                r.median("ours", "step_ms"),
                r.median("peer", "step_ms"),
                r.median("ours", "alone_ms"),
            )
            losses = r.median("ours", "loss"), r.median("peer", "loss")
            if not math.isclose(*losses, rel_tol=2e-2 if GPUS else 2e-3):
                raise SystemExit(f"{title}: the two sides end at different losses, {losses}.")
            self.ratios[title] = (theirs / step, theirs / alone)
            rows.append(
                [
                    title,
                    r.show("ours", "step_ms"),
                    r.show("peer", "step_ms"),
                    f"**{theirs / step:.2f}×**",
                    r.show("compiled", "step_ms") if "compiled" in sides else "not run",
                    f"{number(alone)} (step: {step / alone:.2f}×)",
                    f"{100 * r.median('ours', 'watch_ms') / step:.2f}%",
                    f"{losses[0]:.4f}, {losses[1]:.4f}",
                ]
            )
        return table(*rows)

    def all_reduce(self) -> str:
        r = Rounds(self.rounds, ours=ours(2, "bench-all-reduce"), peer=peer(2, "all-reduce"))
        rows = [["µs", "lockstep", "MPI_Allreduce", "ratio", "Gloo", "ratio", "one memcpy"]]
        for title, size in [("4 KiB", 4), ("1 MiB", 1024), ("25 MiB", 25 * 1024)]:
            time = r.median("ours", f"lockstep_{size}")
            row = [title, r.show("ours", f"lockstep_{size}", 1000)]
            for side, name in [("ours", f"mpi_{size}"), ("peer", f"gloo_{size}")]:
                row += [r.show(side, name, 1000), f"**{r.median(side, name) / time:.2f}×**"]
            rows.append([*row, number(1000 * r.median("ours", f"copy_{size}"))])
        return table(*rows)

    def footprint(self) -> str:
        vmamba, small = self.job("vmamba"), [*self.job("mlp-small")[:2], 1]
        rows = [["", "lockstep", "PyTorch DDP", "ratio"]]
        for title, job, name in [
            ("Peak PSS of a rank, VMamba-T, MiB", vmamba, "pss_mib"),
            ("Launch to first step, MLP 0.5 M, s", small, "first_step"),
        ]:
            r = Rounds(
                self.rounds,
                name == "pss_mib",
                ours=ours(2, "bench-step", *job, "steps-only"),
                peer=peer(2, "step", *job),
            )
            ratio = r.median("ours", name) / r.median("peer", name)
            rows.append([title, r.show("ours", name), r.show("peer", name), f"**{ratio:.2f}×**"])
        return table(*rows)

    def recomputation(self) -> str:
        rows = [
            [
                "VMamba-T, 224²",
                "peak PSS at batch 2, MiB",
                "at batch 6",
                "MiB an image",
                "ms a step at batch 6",
            ]
        ]
        for title, flags in [("plain", []), ("activation checkpointing", ["recompute"])]:
            small, large = (
                run(ours(1, "bench-step", *self.job("vmamba", batch), "steps-only", *flags), True)
                for batch in (2, 6)
            )
            rows.append(
                [
                    title,
                    *map(
                        number,
                        (
                            small["pss_mib"],
                            large["pss_mib"],
                            (large["pss_mib"] - small["pss_mib"]) / 4,
                            large["step_ms"],
                        ),
                    ),
                ]
            )
        return table(*rows)

    def scan(self) -> str:
        r = Rounds(1, ours=["bench-scan"])
        rows = [
            ["state size", "fused, ms", "reference, ms", "ratio", "GB/s", "GB/s of a plain copy"]
        ]
        for states in (1, 16):
            fused, plain, rate = (
                r.median("ours", f"{name}_{states}")
                for name in ("fused_ms", "reference_ms", "gb_per_s")
            )
            rows.append(
                [
                    str(states),
                    number(fused),
                    number(plain),
                    f"**{plain / fused:.1f}×**",
                    number(rate),
                    number(r.median("ours", "copy_gb_per_s")),
                ]
            )
        return table(*rows)

    def loader(self) -> str:
        folder = inputs.photographs(self.scratch / "photographs")
        r = Rounds(
            self.rounds,
            ours=["bench-loader", folder],
            peer=[sys.executable, HERE / "peer.py", "loader", folder],
        )
        rows = [
            [
                "augment",
                "lockstep, images/s",
                "torchvision and timm",
                "ratio",
                "peak RSS so far, MiB",
            ]
        ]
        for name in ("none", "basic", "imagenet"):
            ratio = r.median("ours", name) / r.median("peer", name)
            rows.append(
                [
                    name,
                    r.show("ours", name),
                    r.show("peer", name),
                    f"**{ratio:.2f}×**",
                    number(r.median("ours", f"peak_mib_after_{name}")),
                ]
            )
        for label in range(1000):
            (many := self.scratch / f"million/{label}").mkdir(parents=True)
            (first := many / "0.jpg").touch()
            for index in range(1, 1000):
                (many / f"{index}.jpg").hardlink_to(first)
        listing = run(["bench-loader", self.scratch / "million", "list-only"])["listing_ms"]
        return f"{table(*rows)}\nListing 1,000 folders of 1,000 files takes {listing / 1000:.1f} s, once they are in the cache.\n"

    def network(self) -> str:
        job = self.job("mlp-large", 1024)[:2] + [1]
        rows = [
            [
                "link",
                "lockstep, ms",
                "PyTorch DDP",
                "compute",
                "of it backward",
                "reduction alone",
                "hidden",
                "the model",
                "with bf16",
            ]
        ]
        for rate in ("1gbit", "4gbit"):
            hosts: Command = [
                "env",
                f"RATE={rate}",
                "unshare",
                "-r",
                "--net",
                "--mount",
                HERE.parent / "tools/two-hosts",
            ]
            step = [
                *hosts,
                "mpirun-two-hosts",
                1,
                "-x",
                "OMP_NUM_THREADS",
                "bench-step",
                *job,
                "none",
            ]
            rank = f"WORLD_SIZE=2 MASTER_ADDR=one MASTER_PORT=29500 {sys.executable} {HERE}/peer.py step {' '.join(map(str, job))}"
            both = f"on-host two RANK=1 GLOO_SOCKET_IFNAME=two {rank} & RANK=0 GLOO_SOCKET_IFNAME=one {rank}; wait"
            r = Rounds(
                self.rounds,
                ours=step,
                peer=[*hosts, "sh", "-c", both],
                compressed=[*step, "bf16", "steps-only"],
            )
            time, alone, forward, update, reduce = (
                r.median("ours", f"{name}_ms")
                for name in ("step", "alone", "forward", "optimizer", "reduce")
            )
            compute, backward = alone + update, alone - forward
            hidden = (compute + reduce - time) / min(backward, reduce)
            model = modelled_step(compute - backward, backward, 1e9 / 8 * int(rate[0]))
            rows.append(
                [
                    rate,
                    r.show("ours", "step_ms"),
                    r.show("peer", "step_ms"),
                    *map(number, (compute, backward, reduce)),
                    f"**{hidden:.0%}**",
                    number(model),
                    r.show("compressed", "step_ms"),
                ]
            )
        return table(*rows)

    def sharding(self) -> str:
        folder = inputs.language_model(self.scratch / "language")
        output = folder / "output"

        def train(ranks: int, sharding: str, steps: int) -> Command:
            shutil.rmtree(output, ignore_errors=True)
            settings = [
                f"train.sharding={sharding}",
                f"train.max_steps={steps}",
                f"train.batch_size={ranks}",
            ]
            return ours(ranks, "trainer", folder / "job.yaml", f"output={output}", *settings)

        # Idle, as a rank is when it has started: the doctor would add its buffers.
        bare = run(
            ours(
                4,
                "trainer",
                "model.name=mlp",
                "model.hidden=[1]",
                "train.epochs=1",
                f"output={folder}/bare",
            ),
            True,
        )["pss_mib"]
        check = ours(4, "trainer", "check", folder / "job.yaml", "train.batch_size=4")
        estimates = subprocess.run(
            list(map(str, check)), capture_output=True, text=True, check=True
        ).stdout
        peaks = {
            name: run(train(4, name, 3), True)["pss_mib"] - bare
            for name in ("none", "optimizer", "full")
        }
        rows = [
            ["sharding", "peak PSS above a bare rank, MiB", "of none", "`trainer check`'s estimate"]
        ]
        for name, peak in peaks.items():
            estimate = float(re.findall(rf"^{name} .* (\d+)$", estimates, re.MULTILINE)[0])
            rows.append(
                [
                    name,
                    number(peak),
                    f"**{peak / peaks['none']:.2f}×**",
                    f"{estimate:.0f} ({estimate / peak - 1:+.0%})",
                ]
            )

        times: dict[str, list[float]] = {"ours": [], "peer": []}
        for _ in range(self.rounds):
            run(train(2, "full", 6))
            lines = [
                json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()
            ]
            theirs = run(peer(2, "fsdp", folder))
            if not math.isclose(lines[-1]["loss"], theirs["loss"], rel_tol=1e-3):
                raise SystemExit("lockstep and FSDP2 end at different losses.")
            times["ours"].append(statistics.median(line["step_ms"] for line in lines[1:]))
            times["peer"].append(theirs["step_ms"])
        step, fsdp = map(statistics.median, times.values())
        return f"{table(*rows)}\nOn 2 ranks a step takes {step:.0f} ms with `full`, and {fsdp:.0f} ms with FSDP2: **{fsdp / step:.2f}×**.\n"


def modelled_step(rest: float, backward: float, bytes_per_second: float) -> float:
    """The model of docs/scaling.md, for the buckets of the 5 M MLP on two hosts."""
    weights = [1024 * 10 + 1536 * 1024, 1536 * 1536, 784 * 1536]
    # Each layer's backward makes two products, but the first layer's only one.
    work = [2 * weights[0], 2 * weights[1], weights[2]]
    ready = done = 0.0
    for elements, part in zip(weights, work, strict=True):
        ready += backward * part / sum(work)
        done = max(done, ready) + 1000 * 4 * elements / (0.956 * bytes_per_second)
    return rest + done


def chart(ratios: dict[str, tuple[float, float]]) -> str:
    scale = 380 / max(map(max, ratios.values()))
    height = 36 * len(ratios)
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="600" height="{height + 34}" font-family="sans-serif" font-size="13">\n'
    svg += '<rect width="100%" height="100%" fill="white"/>\n'
    for row, (title, (ratio, limit)) in enumerate(ratios.items()):
        y = 36 * row + 8
        svg += f'<text x="130" y="{y + 15}" text-anchor="end">{title}</text>'
        for length, colour in [(limit, "#d7e2f1"), (ratio, "#2563b0")]:
            svg += (
                f'<rect x="140" y="{y}" width="{length * scale:.0f}" height="22" fill="{colour}"/>'
            )
        svg += f'<text x="{146 + max(ratio, limit) * scale:.0f}" y="{y + 15}">{ratio:.2f}×</text>\n'
    svg += f'<path d="M{140 + scale:.0f} 2v{height + 4}" stroke="#d1580c" stroke-width="2"/>\n'
    legend = "Speed against PyTorch DDP (orange line). Pale: forward and backward alone."
    return f'{svg}<text x="300" y="{height + 25}" text-anchor="middle">{legend}</text></svg>\n'


def main() -> None:
    names = [
        "steps",
        "all_reduce",
        "footprint",
        "recomputation",
        "scan",
        "loader",
        "network",
        "sharding",
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument(
        "--write", action=argparse.BooleanOptionalAction, default=not GPUS, help="the docs"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"there is no benchmark {unknown.pop()}")

    with tempfile.TemporaryDirectory() as scratch:
        benchmarks = Benchmarks(Path(scratch), arguments)
        for name in arguments.names or (["steps", "scan"] if GPUS else names):
            measure: Callable[[], str] = getattr(benchmarks, name)
            text = measure()
            print(f"{name}\n\n{text}", flush=True)
            if not arguments.write:
                continue
            page = (DOCS / "performance.md").read_text()
            before, rest = page.split(f"<!-- {name} -->\n")
            (DOCS / "performance.md").write_text(
                f"{before}<!-- {name} -->\n{text}{rest[rest.index('<!-- end -->') :]}"
            )
            if name == "steps":
                (DOCS / "performance.svg").write_text(chart(benchmarks.ratios))


if __name__ == "__main__":
    main()
