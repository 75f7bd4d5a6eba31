task: restore
output: runs/restore
restore: {width: 16, patch: 32}
data: {train: pairs/train, val: pairs/val}
train: {epochs: 20, batch_size: 8}
optimizer: {lr: 3e-3}
