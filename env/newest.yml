# The newest LibTorch, with MPICH: LOCKSTEP_ENV=newest LOCKSTEP_BUILD=build-newest ./run test
channels: [conda-forge, nodefaults]
dependencies:
  - libtorch=2.14.1=cpu_mkl*
  - mpich=4
  - clangxx=22
  - clang-tools=22
  - compiler-rt=22
  - lld=22
  - libstdcxx-devel_linux-64=15
  - libgcc-devel_linux-64=15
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
