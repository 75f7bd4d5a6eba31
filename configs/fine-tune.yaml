# Fine-tunes a published VMamba-T on a folder of photos. Give model.weights and data.train.
output: runs/fine-tune
model: {name: vmamba_tiny_s1l8}
data: {format: image_folder, image_size: 224, augment: basic, val_fraction: 0.1}
train: {epochs: 10, batch_size: 64, micro_batch_size: 32, clip_norm: 5, label_smoothing: 0.1}
optimizer:
  name: adamw
  lr: 1e-4
  lr_scales: {"classifier.head": 10}
  weight_decay: 0.05
  decay_vectors: false
schedule: {name: cosine, warmup_epochs: 1}
