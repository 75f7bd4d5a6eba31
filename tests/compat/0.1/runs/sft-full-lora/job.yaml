{
 "model": {
  "name": "causal_lm",
  "weights": "inputs/llama",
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
  "name": "adamw",
  "lr": 0.02,
  "eps": 0.001,
  "weight_decay": 0.05
 },
 "task": "sft",
 "seed": 7,
 "output": "runs/sft-full-lora/output",
 "data": {
  "format": "jsonl",
  "train": "inputs/sft.jsonl",
  "val": "inputs/sft.jsonl"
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
