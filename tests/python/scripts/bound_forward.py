"""A script for nn.DataParallel, whose model chooses its forward as VMamba's SS2D does.

usage: bound_forward.py WEIGHTS [DEVICE]
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)
        self.forward = self.forward_v2

    def forward_v2(self, x):
        return x + self.mix(x).tanh()


torch.manual_seed(0)
device = sys.argv[2] if len(sys.argv) > 2 else "cpu"
data = TensorDataset(torch.randn(15, 4), torch.randint(3, (15,)))
model = nn.Sequential(nn.Linear(4, 8), Mixer(), nn.LayerNorm(8), nn.Linear(8, 3))
model = nn.DataParallel(model)
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in range(2):
    for x, y in DataLoader(data, batch_size=7, shuffle=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y.to(device))
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: {loss.item():.3f}")
torch.save(model.state_dict(), sys.argv[1])
