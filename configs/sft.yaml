# Supervised fine-tuning of a language model on chats or token ids. Give model.weights and data.train.
output: runs/sft
task: sft
model: {name: causal_lm, dtype: bf16}
train: {epochs: 1, batch_size: 32, micro_batch_size: 2, clip_norm: 1, sharding: full, log_every: 1}
optimizer: {name: adamw, lr: 2e-5}
schedule: {name: cosine, warmup_steps: 10}
