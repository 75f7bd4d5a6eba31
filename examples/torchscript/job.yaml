# Trains the model that tiny_mamba.py has written, on the Fashion-MNIST sample.
output: runs/tiny-mamba
model: {name: torchscript, weights: tiny_mamba.pt}
data:
  format: idx
  train: ../../configs/fashion-mnist/train-images-idx3-ubyte.gz
  val: ../../configs/fashion-mnist/t10k-images-idx3-ubyte.gz
train: {epochs: 3, batch_size: 64, log_every: 20}
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.05}
schedule: {name: cosine, warmup_steps: 20}
