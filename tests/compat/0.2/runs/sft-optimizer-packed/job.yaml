{
 "model": {
  "name": "causal_lm",
  "weights": "../0.1/inputs/llama"
 },
 "data": {
  "train": "../0.1/inputs/sft.jsonl",
  "val_fraction": 0.25,
  "max_length": 16,
  "packing": true
 },
 "train": {
  "batch_size": 3,
  "max_steps": 10,
  "val_every_steps": 3,
  "log_every": 1,
  "sharding": "optimizer"
 },
 "optimizer": {
  "name": "adamw",
  "eps": 0.001,
  "weight_decay": 0.05
 },
 "task": "sft",
 "seed": 7,
 "output": "runs/sft-optimizer-packed/output",
 "checkpoint": {
  "keep": 1
 }
}
