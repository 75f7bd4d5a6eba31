"""usage: resumable.py FOLDER SHARDING LAST_STEP"""

import random
import sys

import lockstep
import torch
from torch import nn

folder, sharding, last_step = sys.argv[1], sys.argv[2], int(sys.argv[3])
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(20, 4).double(), torch.randint(3, (20,)))
blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(2)]
model = nn.ModuleDict({"blocks": nn.ModuleList(blocks), "head": nn.Linear(4, 3)}).double()
model.forward = lambda x: model["head"](blocks[1](blocks[0](x)))
wrapped = lockstep.DistributedDataParallel(
    model, sharding=sharding, blocks=[nn.Sequential] if sharding == "full" else None
)
optimizer = lockstep.AdamW(wrapped.parameters(), eps=1e-3)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
loader = lockstep.DataLoader(data, batch_size=7, shuffle=True)
checkpoints = lockstep.Checkpoints(
    folder, optimizer=optimizer, model=wrapped, scheduler=scheduler, loader=loader
)
random.seed(lockstep.group.rank)
step = checkpoints.resume() or 0
print("from", step)
while step < last_step:
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(x), y).backward()
        optimizer.step()
        scheduler.step()
        drawn, step = random.random(), step + 1
        if step == last_step:
            break
checkpoints.save(step)
wrapped.save_pretrained(folder)
print("drew", drawn)
