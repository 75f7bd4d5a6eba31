# A small VM-UNet learns to find discs, boxes and triangles. The data lies beside this file.
output: runs/shapes
task: segment
model: {name: vm_unet, width: 32, depths: [1, 1], decoder_depths: [1, 1], d_state: 1, drop_path: 0}
segment: {dice_weight: 1}
data:
  format: masks
  train: shapes/train
  val: shapes/val
  classes: [background, disc, box, triangle]
  image_size: 64
  resize: none
  scale: [0.8, 1.25]
  horizontal_flip: true
train: {max_steps: 200, batch_size: 8, val_every_steps: 50, clip_norm: 1}
optimizer: {name: adamw, lr: 6e-3}
schedule: {name: cosine, warmup_steps: 10}
