task: sft
output: output
model: {name: causal_lm, weights: llama, lora: {rank: 2}}
data: {train: sft.jsonl, val_fraction: 0.25}
train: {batch_size: 4, max_steps: 6}
optimizer: {weight_decay: 0.1}
