# The published recipe for VM-UNet on ISIC 2017 or 2018. Give data.train and data.val, which each hold
# images/ and masks/, and in model.weights the classifier vmamba_small_e238_ema.pth.
output: runs/isic-vm-unet
task: segment
model: {name: vm_unet, num_classes: 1}
segment: {dice_weight: 1}
data:
  format: masks
  image_size: 256
  # The published weights expect each image stretched to the range from 0 to 255.
  min_max: true
  mean: 0
  std: 0.00392156862745098
  horizontal_flip: true
  vertical_flip: true
  rotation: 180
# The paper's "mIoU" is this score.
train: {epochs: 300, batch_size: 32, monitor: foreground_iou}
optimizer: {name: adamw, lr: 1e-3, weight_decay: 0.01}
schedule: {name: cosine, cosine_epochs: 50, final_lr: 1e-5}
