"""A step through the Python package, on the job of `peer.py step`.

usage: python_step.py MODEL FOLDER STEPS_PER_BLOCK whole|shares [sharded]
"""

import sys
from itertools import count
from pathlib import Path

import lockstep
import torch
from peer_models import make_model
from peer_timing import milliseconds, result

name, folder, steps, form, *sharded = sys.argv[1:]
rank, device = lockstep.group.rank, lockstep.group.device
torch.backends.cudnn.benchmark = True
weights, data = torch.load(Path(folder, "peer.pt"))
model = make_model(name)
model.load_state_dict(weights)
rows = data["labels"].shape[2]
inputs, labels = (
    (data[key].flatten(1, 2) if form == "whole" else data[key][:, rank]).to(device)
    for key in ("input", "labels")
)
batches = list(zip(inputs, labels, strict=True))
if inputs.dim() == 5:
    model.to(memory_format=torch.channels_last)
    batches = [(x.contiguous(memory_format=torch.channels_last), y) for x, y in batches]
wrap = lockstep.DataParallel if form == "whole" else lockstep.DistributedDataParallel
model = wrap(model.to(device), sharding="optimizer" if sharded else "none")
if sharded:
    optimizer = lockstep.AdamW(model.parameters(), 1e-5)
else:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
numbers = count()
last: list[torch.Tensor] = []


def one_step() -> None:
    x, y = batches[next(numbers) % len(batches)]
    optimizer.zero_grad()
    last[:] = model(x), y
    torch.nn.functional.cross_entropy(*last).backward()
    optimizer.step()


one_step()
result("step_ms", milliseconds(int(steps), one_step))
# The peer reports the loss of rank 0's rows.
result("loss", torch.nn.functional.cross_entropy(*(each[:rows] for each in last)).item())
