{
 "model": {
  "name": "mlp",
  "hidden": [
   4
  ]
 },
 "data": {
  "train": "../0.1/inputs/photos",
  "val_fraction": 0.34,
  "image_size": 8,
  "augment": "basic"
 },
 "train": {
  "batch_size": 3,
  "ema_decay": 0.8,
  "max_steps": 10,
  "val_every_steps": 3,
  "log_every": 1,
  "sharding": "optimizer"
 },
 "optimizer": {
  "name": "sgd",
  "lr": 0.01,
  "momentum": 0.9
 },
 "schedule": {
  "name": "cosine",
  "warmup_steps": 2
 },
 "task": "classify",
 "seed": 7,
 "output": "runs/classify-optimizer-photos/output",
 "checkpoint": {
  "keep": 1
 }
}
