{
 "model": {
  "name": "causal_lm",
  "weights": "../0.1/inputs/qwen2"
 },
 "data": {
  "train": "../0.1/inputs/dpo.jsonl",
  "val_fraction": 0.25
 },
 "train": {
  "batch_size": 6,
  "max_steps": 10,
  "val_every_steps": 3,
  "log_every": 1,
  "sharding": "full"
 },
 "optimizer": {
  "name": "adamw",
  "eps": 0.001,
  "weight_decay": 0.05
 },
 "task": "dpo",
 "seed": 7,
 "output": "runs/dpo-full/output",
 "checkpoint": {
  "keep": 1
 }
}
