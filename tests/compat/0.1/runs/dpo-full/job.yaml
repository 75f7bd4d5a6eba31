{
 "model": {
  "name": "causal_lm",
  "weights": "inputs/qwen2"
 },
 "optimizer": {
  "name": "sgd",
  "lr": 0.05,
  "momentum": 0.9
 },
 "task": "dpo",
 "seed": 7,
 "output": "runs/dpo-full/output",
 "data": {
  "format": "jsonl",
  "train": "inputs/dpo.jsonl",
  "val": "inputs/dpo.jsonl"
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
