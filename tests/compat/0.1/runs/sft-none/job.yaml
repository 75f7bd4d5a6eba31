{
 "model": {
  "name": "causal_lm",
  "weights": "inputs/qwen2"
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
  "sharding": "none",
  "log_every": 1,
  "clip_norm": 0.5
 },
 "task": "sft",
 "seed": 7,
 "output": "runs/sft-none/output",
 "data": {
  "format": "jsonl",
  "train": "inputs/sft.jsonl",
  "val": "inputs/sft.jsonl"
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
