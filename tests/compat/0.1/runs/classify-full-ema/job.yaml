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
  "name": "adamw",
  "lr": 0.02,
  "eps": 0.001,
  "weight_decay": 0.05
 },
 "train": {
  "batch_size": 8,
  "max_steps": 10,
  "sharding": "full",
  "log_every": 1,
  "ema_decay": 0.8
 },
 "task": "classify",
 "seed": 7,
 "output": "runs/classify-full-ema/output",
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
