lockstep_layer(
  models
  USES io nn
  SOURCES causal_lm.cpp causal_lm_config.cpp log_probs.cpp lora.cpp mlp.cpp resnet.cpp
          vmamba.cpp vmamba_presets.cpp
  PUBLIC_HEADERS causal_lm.h lora.h mlp.h resnet.h vmamba.h)
target_link_libraries(lockstep_models PRIVATE lockstep_json)

# The operators are a library of their own, which Python can load without the rest.
lockstep_layer(
  scan
  SOURCES scan/fused.cpp scan/operator.cpp scan/reference.cpp
  PUBLIC_HEADERS scan.h)

if(hwy_FOUND)
  target_sources(lockstep_scan PRIVATE scan/highway.cpp)
  target_link_libraries(lockstep_scan PRIVATE hwy::hwy)
  set_source_files_properties(scan/highway.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                              SKIP_UNITY_BUILD_INCLUSION ON)
else()
  target_sources(lockstep_scan PRIVATE scan/no_highway.cpp)
endif()

if(TARGET torch_cuda)
  target_sources(lockstep_scan PRIVATE scan/cuda.cu)
else()
  target_sources(lockstep_scan PRIVATE scan/no_cuda.cpp)
endif()
