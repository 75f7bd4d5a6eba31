# What the wheel is built with, and the Python that runs scripts on GPUs, real or simulated. Its
# PyTorch is the one that pip installs.
# With these C and C++ libraries, the wheel runs on Ubuntu 22.04 and Debian 12.
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12
  - pip
  - sysroot_linux-64=2.34
  - gxx_linux-64=12 # nvcc's host compiler, whose libstdc++ Clang uses too
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-libraries-dev
  - cuda-nvtx-dev
  - clangxx=22
  - lld=22
  - cmake=4.4
  - ninja=1.13
  - ccache=4
  - libhwy=1.4
  - nlohmann_json=3.12
  - libutf8proc=2
  - xxhash=0.8
  - yaml-cpp=0.8
  - zlib=1.3
  - libjpeg-turbo=3
  - libpng=1.6
  - libtiff=4
  - libwebp-base=1
  - libboost-devel=1.91
  - scikit-build-core=0.12
  - auditwheel=6.6
  - patchelf=0.17
  - pytest
  - pip:
      - torch==2.11.0
      - torchvision==0.26.0
      - timm==1.0.27
      - transformers==5.17.0
      - peft==0.18.1
      - expecttest==0.3.0 # for the tests that come with PyTorch
