# Python for the trainer's helper, for the tests that compare with PyTorch, and for the linters.
# Made in .env/python.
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
  - pyarrow-core
  - libparquet
  - pytest
  - ruff
  - mypy
