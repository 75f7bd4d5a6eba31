# The default job: a small VMamba on the Fashion-MNIST sample beside this file.
output: runs/default
model: {name: vmamba, width: 24, depths: [1, 1, 1, 1]}
data:
  format: idx
  train: fashion-mnist/train-images-idx3-ubyte.gz
  val: fashion-mnist/t10k-images-idx3-ubyte.gz
train: {epochs: 5, batch_size: 64, log_every: 20}
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.05}
schedule: {name: cosine, warmup_steps: 30}
