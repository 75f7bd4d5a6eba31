model:
  name: vmamba
  width: 8
  depths: [1]
data:
  format: tensors
  train: images.safetensors
