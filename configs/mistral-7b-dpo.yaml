# DPO of all of Mistral-7B, on 8 GPUs of 24 GB. Give model.weights and data.train.
# The policy, its optimizer and the reference fit only if they are fully sharded. Each micro-batch
# gathers the weights again, so a step is one micro-batch.
output: runs/mistral-7b-dpo
task: dpo
model: {name: causal_lm, dtype: bf16}
data: {max_length: 1024}
dpo: {beta: 0.1}
train:
  epochs: 1
  batch_size: 16
  sharding: full
  activation_checkpointing: true
  clip_norm: 1
  log_every: 1
optimizer: {name: adamw, lr: 5e-7}
schedule: {name: cosine, warmup_steps: 10}
checkpoint: {keep: 1}
