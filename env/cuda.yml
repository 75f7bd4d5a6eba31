# The toolchain and libraries of a CUDA build. `./run` makes this environment in .env/cuda.
# The solver takes the newest of the two CUDA versions that the driver can run.
channels: [conda-forge, nodefaults]
dependencies:
  - libtorch=2.10.0=cuda*_mkl*
  - cuda-version>=12.9,<13.1
  - cuda-nvcc
  - cuda-cuobjdump # for `./run bench kernel_code`
  - cuda-cudart-dev
  - cuda-libraries-dev
  - cuda-nvtx-dev
  - nccl=2
  - gxx_linux-64=14 # nvcc's host compiler
  - openmpi=5.0
  - clangxx=22
  - clang-tools=22
  - compiler-rt=22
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
  - gtest=1.17
  - gmock=1.17
  - rapidcheck=2023.4.13
  - libboost-devel=1.91 # the simulator runs a kernel's threads on Boost.Context
