# Qwen2.5-7B with LoRA, on 2 GPUs of 24 GB. Give model.weights and data.train.
# Each GPU holds the whole frozen model, so only the adapters' gradients travel.
output: runs/qwen2.5-7b-lora
task: sft
model:
  name: causal_lm
  dtype: bf16
  lora: {rank: 16, alpha: 32, dropout: 0.05, targets: [all-linear]}
data: {max_length: 2048}
train:
  epochs: 1
  batch_size: 16
  micro_batch_size: 2
  sharding: none
  activation_checkpointing: true
  clip_norm: 1
  log_every: 1
optimizer: {name: adamw, lr: 1e-4}
schedule: {name: cosine, warmup_steps: 10}
