"""Generation and a LoRA step on SmolLM2-135M-Instruct, against transformers and PEFT."""

import json
import math
import random
import shutil
import statistics
import sys
from pathlib import Path

from measure import HERE, Rounds, Setup, number, ours, peer, run, table, times

NEW_TOKENS = 24
ROWS_PER_RANK = 4


def smollm2() -> str:
    from huggingface_hub import snapshot_download

    files = ["*.json", "model.safetensors", "*.jinja"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)


def generation(setup: Setup) -> str:
    rows = []
    for title, lengths in [
        ("1 prompt of 40 tokens", [40]),
        ("4 prompts of 20 to 50", [20, 30, 40, 50]),
    ]:
        job = [smollm2(), NEW_TOKENS, *lengths]
        r = Rounds(
            setup.rounds,
            ours=["bench-generate", *job],
            peer=[sys.executable, HERE / "peer.py", "generate", *job],
        )
        if r.median("ours", "checksum") != r.median("peer", "checksum"):
            raise SystemExit(f"{title}: the two sides generate different tokens.")
        rows.append(
            {
                f"ms for {NEW_TOKENS} new tokens": title,
                "lockstep": r.show("ours", "ms"),
                "transformers": r.show("peer", "ms"),
                "ratio": times(r.median("peer", "ms") / r.median("ours", "ms")),
            }
        )
    return table(rows)


def write_rows(path: Path, prompts: tuple[int, int], answers: tuple[int, int]) -> Path:
    draw = random.Random(0)
    with path.open("w") as file:
        for _ in range(6 * 2 * ROWS_PER_RANK):
            prompt, answer = (
                draw.choices(range(1000, 9000), k=draw.randint(*x)) for x in (prompts, answers)
            )
            print(
                json.dumps({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}),
                file=file,
            )
    return path


def lora(setup: Setup) -> str:
    output = setup.scratch / "lora"
    rows = []
    for title, prompts, answers in [
        ("chats: 20 to 80 tokens of prompt, and 10 to 100 of answer", (20, 80), (10, 100)),
        ("all rows 100 tokens, and all tokens targets", (1, 1), (99, 99)),
    ]:
        data = write_rows(setup.scratch / "rows.jsonl", prompts, answers)
        settings = [
            f"model={{weights: {smollm2()}, dtype: fp32, lora: {{rank: 16, alpha: 32}}}}",
            f"data={{train: {data}, shuffle: false}}",
            f"train:={{batch_size: {2 * ROWS_PER_RANK}, log_every: 1}}",
            f"output={output}",
        ]
        our_times, their_times = [], []
        for _ in range(setup.rounds):
            shutil.rmtree(output, ignore_errors=True)
            run(ours(2, "trainer", HERE.parent / "configs/sft.yaml", *settings))
            lines = list(map(json.loads, (output / "metrics.jsonl").read_text().splitlines()))
            theirs = run(peer(2, "lora", smollm2(), data, ROWS_PER_RANK, 1))
            if not math.isclose(lines[0]["loss"], theirs["loss"], rel_tol=1e-4):
                raise SystemExit(f"{title}: the two sides start at different losses.")
            our_times.append(statistics.median(line["step_ms"] for line in lines[1:]))
            their_times.append(theirs["step_ms"])
        step, their_step = statistics.median(our_times), statistics.median(their_times)
        rows.append(
            {
                "ms a step": title,
                "lockstep": number(step),
                "PEFT under DDP": number(their_step),
                "ratio": times(their_step / step),
            }
        )
    return table(rows)
