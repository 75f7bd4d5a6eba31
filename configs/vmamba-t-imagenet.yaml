# The published ImageNet-1K recipe for VMamba-T. Its rates are those for a batch of 1024: scale all
# three with the batch. Give data.train and data.val, which hold a folder for each class.
output: runs/vmamba-t-imagenet
model: {name: vmamba_tiny_s1l8}
data: {format: image_folder, image_size: 224, augment: imagenet}
train:
  epochs: 300
  batch_size: 1024
  micro_batch_size: 128
  drop_last: true
  precision: fp16
  clip_norm: 5
  label_smoothing: 0.1
  mixup: 0.8
  cutmix: 1.0
  ema_decay: 0.9999
  tf32: true
  log_every: 50
optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.05, decay_vectors: false}
schedule: {name: cosine, warmup_epochs: 20, start_lr: 1e-6, final_lr: 1e-5}
checkpoint: {every_steps: 1000}
