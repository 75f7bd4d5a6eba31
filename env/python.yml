# Python PyTorch, which the tests compare against, and the Python linters. Made in .env/python.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pytorch=2.10.0=cpu_mkl*
  - torchvision=0.25
  - safetensors
  - timm
  - transformers
  - peft
  - tensorboard
  - scikit-image
  - pytest
  - ruff
  - mypy
