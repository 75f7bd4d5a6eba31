{
 "model": {
  "name": "mlp",
  "hidden": [
   5
  ]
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
  "sharding": "optimizer",
  "log_every": 1,
  "precision": "fp16"
 },
 "task": "classify",
 "seed": 7,
 "output": "runs/classify-optimizer-fp16/output",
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
