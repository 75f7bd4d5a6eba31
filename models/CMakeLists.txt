lockstep_layer(
  models
  USES io nn
  SOURCES attention.cpp dropout.cpp generation.cpp sampling.cpp vision_encoder.cpp
          causal_lm.cpp causal_lm_config.cpp chain.cpp log_probs.cpp lora.cpp mlp.cpp resnet.cpp
          upernet.cpp vm_unet.cpp vmamba.cpp vmamba_presets.cpp
  PUBLIC_HEADERS causal_lm.h dropout.h lora.h mlp.h resnet.h upernet.h vm_unet.h vmamba.h)
target_link_libraries(lockstep_models PRIVATE lockstep_json)

# The operators are a library of their own, which Python can load without the rest.
lockstep_layer(
  fused
  SOURCES fused/conv.cpp fused/first_use.cpp fused/masks.cpp fused/norm.cpp fused/pointwise.cpp
          fused/projected_scan.cpp fused/scan.cpp fused/scan_launch.cpp fused/scan_operator.cpp
          fused/scan_reference.cpp fused/shifted_exp.cpp kernels/launch.cpp
  PUBLIC_HEADERS fused.h scan.h)
lockstep_include_root(lockstep_fused nn)

if(hwy_FOUND)
  set(cpu_kernels kernels/cpu/highway.cpp)
  target_link_libraries(lockstep_fused PRIVATE hwy::hwy)
else()
  set(cpu_kernels kernels/cpu/no_highway.cpp)
endif()
target_sources(lockstep_fused PRIVATE ${cpu_kernels})
set_source_files_properties(${cpu_kernels} PROPERTIES SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)

if(TARGET torch_cuda)
  target_sources(lockstep_fused PRIVATE kernels/gpu/cuda.cu)
else()
  target_sources(lockstep_fused PRIVATE kernels/gpu/no_cuda.cpp)
endif()
