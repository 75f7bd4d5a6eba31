{
 "model": {
  "name": "mlp",
  "hidden": [
   5
  ],
  "dtype": "bf16"
 },
 "optimizer": {
  "name": "sgd",
  "lr": 0.005,
  "momentum": 0.9
 },
 "task": "classify",
 "seed": 7,
 "output": "runs/classify-full-bf16/output",
 "data": {
  "format": "tensors",
  "train": "inputs/images.safetensors",
  "val": "inputs/images.safetensors"
 },
 "train": {
  "batch_size": 8,
  "max_steps": 10,
  "sharding": "full",
  "log_every": 1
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
