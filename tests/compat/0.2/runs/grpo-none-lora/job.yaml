{
 "model": {
  "name": "causal_lm",
  "weights": "../0.1/inputs/qwen2",
  "lora": {
   "rank": 2,
   "merge": true
  }
 },
 "data": {
  "train": "inputs/prompts.jsonl",
  "val_fraction": 0.25
 },
 "grpo": {
  "rewards": [
   "inputs/rewards.py:odd"
  ],
  "num_generations": 4,
  "max_new_tokens": 5,
  "beta": 0.04
 },
 "train": {
  "batch_size": 3,
  "max_steps": 10,
  "val_every_steps": 3,
  "log_every": 1,
  "sharding": "none"
 },
 "optimizer": {
  "name": "adamw",
  "eps": 0.001,
  "weight_decay": 0.05,
  "lr": 0.02
 },
 "task": "grpo",
 "seed": 7,
 "output": "runs/grpo-none-lora/output",
 "checkpoint": {
  "keep": 1
 }
}
