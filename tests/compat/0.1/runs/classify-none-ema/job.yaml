{
 "model": {
  "name": "vmamba",
  "width": 8,
  "depths": [
   1
  ],
  "mlp_ratio": 1
 },
 "optimizer": {
  "name": "sgd",
  "lr": 0.05,
  "momentum": 0.9
 },
 "train": {
  "batch_size": 8,
  "max_steps": 10,
  "sharding": "none",
  "log_every": 1,
  "ema_decay": 0.8
 },
 "task": "classify",
 "seed": 7,
 "output": "runs/classify-none-ema/output",
 "data": {
  "format": "tensors",
  "train": "inputs/images.safetensors",
  "val": "inputs/images.safetensors"
 },
 "schedule": {
  "name": "cosine",
  "warmup_steps": 2,
  "final_lr": 0.005
 },
 "checkpoint": {
  "keep": 1
 }
}
