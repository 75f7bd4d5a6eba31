{
 "model": {
  "name": "causal_lm",
  "weights": "inputs/llama"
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
  "micro_batch_size": 3
 },
 "task": "dpo",
 "seed": 7,
 "output": "runs/dpo-optimizer/output",
 "data": {
  "format": "jsonl",
  "train": "inputs/dpo.jsonl",
  "val": "inputs/dpo.jsonl"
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
