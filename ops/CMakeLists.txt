# The operators are a library of their own, which Python can load without the rest.
lockstep_layer(
  operators
  SOURCES products.cpp fused/conv.cpp fused/first_use.cpp fused/masks.cpp fused/norm.cpp
          fused/pointwise.cpp fused/projected_scan.cpp fused/scan.cpp fused/scan_function.cpp
          fused/scan_launch.cpp fused/scan_operator.cpp fused/scan_reference.cpp fused/shifted_exp.cpp
          kernels/launch.cpp
  PUBLIC_HEADERS fused.h products.h scan.h)

if(hwy_FOUND)
  set(cpu_kernels kernels/cpu/highway.cpp)
  target_link_libraries(lockstep_operators PRIVATE hwy::hwy)
else()
  set(cpu_kernels kernels/cpu/no_highway.cpp)
endif()
target_sources(lockstep_operators PRIVATE ${cpu_kernels})
set_source_files_properties(${cpu_kernels} PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)

if(TARGET torch_cuda)
  target_sources(lockstep_operators PRIVATE kernels/gpu/cuda.cu)
else()
  target_sources(lockstep_operators PRIVATE kernels/gpu/no_cuda.cpp)
endif()

add_library(lockstep_ops SHARED)
add_library(lockstep::ops ALIAS lockstep_ops)
set_target_properties(lockstep_ops PROPERTIES EXPORT_NAME ops)
lockstep_assemble(lockstep_ops operators)
# This lets a program that links with the operators alone include <lockstep/models/scan.h>.
lockstep_include_root(lockstep_ops models/scan.h)
target_link_libraries(lockstep_ops PUBLIC torch)
target_link_libraries(lockstep_ops_internal INTERFACE torch)
