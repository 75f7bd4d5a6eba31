# GRPO of Qwen2.5-VL-3B with LoRA on pictures of digits, on 2 GPUs of 24 GB. Give model.weights and
# data.train, whose rows have a prompt, an image and an answer.
# The reference is the same model with its adapters off, and only their gradients travel.
output: runs/qwen2.5-vl-3b-grpo
task: grpo
model:
  name: causal_lm
  dtype: bf16
  lora: {rank: 16, alpha: 32, targets: [q_proj, k_proj, v_proj, o_proj]}
# An image becomes at most 256 tokens.
data: {max_length: 512, max_pixels: 200704}
grpo:
  rewards: ["rewards.py:accuracy"]
  num_generations: 8
  max_new_tokens: 256
  beta: 0.04
train:
  epochs: 1
  batch_size: 8
  micro_batch_size: 8
  sharding: none
  activation_checkpointing: true
  clip_norm: 1
  log_every: 1
optimizer: {name: adamw, lr: 1e-5}
