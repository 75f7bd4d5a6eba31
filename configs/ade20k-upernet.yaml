# The published recipe for VMamba-T with UPerNet on ADE20K. Give images/training as data.train,
# images/validation as data.val, and in model.weights the classifier vmamba_tiny_s1l8.
output: runs/ade20k-upernet
task: segment
model: {name: upernet, backbone: vmamba_tiny_s1l8, num_classes: 150}
# As in mmsegmentation, the loss is divided by all pixels, the ignored ones too.
segment: {avg_non_ignore: false}
data:
  format: masks
  images: "*"
  masks: "../../annotations/{split}/*"
  reduce_zero_label: true
  image_size: 512
  resize: [2048, 512]
  augment: basic
  largest_class_share: 0.75
train: {max_steps: 160000, batch_size: 16, drop_last: true, val_every_steps: 16000, log_every: 50}
optimizer: {name: adamw, lr: 6e-5, weight_decay: 0.01, no_decay: ["*norm*"]}
schedule: {name: linear, warmup_steps: 1500}
checkpoint: {every_steps: 2000}
