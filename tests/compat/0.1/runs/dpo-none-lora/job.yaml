{
 "model": {
  "name": "causal_lm",
  "weights": "inputs/qwen2",
  "lora": {
   "rank": 2,
   "alpha": 4,
   "targets": [
    "q_proj",
    "down_proj"
   ]
  }
 },
 "optimizer": {
  "name": "sgd",
  "lr": 0.5,
  "momentum": 0.9
 },
 "task": "dpo",
 "seed": 7,
 "output": "runs/dpo-none-lora/output",
 "data": {
  "format": "jsonl",
  "train": "inputs/dpo.jsonl",
  "val": "inputs/dpo.jsonl"
 },
 "train": {
  "batch_size": 8,
  "max_steps": 10,
  "sharding": "none",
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
