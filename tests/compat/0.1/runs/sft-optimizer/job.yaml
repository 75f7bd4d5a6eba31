{
 "model": {
  "name": "causal_lm",
  "weights": "inputs/llama"
 },
 "optimizer": {
  "name": "sgd",
  "lr": 0.05,
  "momentum": 0.9,
  "nesterov": true
 },
 "task": "sft",
 "seed": 7,
 "output": "runs/sft-optimizer/output",
 "data": {
  "format": "jsonl",
  "train": "inputs/sft.jsonl",
  "val": "inputs/sft.jsonl"
 },
 "train": {
  "batch_size": 8,
  "max_steps": 10,
  "sharding": "optimizer",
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
