# All of Fashion-MNIST, where Debian's and Ubuntu's package dataset-fashion-mnist puts it.
output: runs/fashion-mnist
model: {name: vmamba, width: 32, depths: [1, 1, 1, 1]}
data:
  format: idx
  train: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  val: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
train: {epochs: 6, batch_size: 128, log_every: 100}
optimizer: {name: adamw, lr: 2e-3, weight_decay: 0.05}
schedule: {name: cosine, warmup_steps: 200}
