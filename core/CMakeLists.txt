set(public_headers
    activation_checkpointing.h archive.h batch_plan.h checkpoints.h cuda_graphs.h data_loader.h
    data_parallel.h devices.h differentiable_collectives.h distributed_data_parallel.h ema.h
    leaves.h metrics.h model_view.h optimizer.h port_check.h precision.h rollback.h sampler.h
    schedule.h stop_signals.h sync_batch_norm.h trace.h weights.h)
lockstep_layer(
  core
  USES comm io nn
  SOURCES distributed_data_parallel.cpp metrics.cpp sampler.cpp stop_signals.cpp
  PUBLIC_HEADERS ${public_headers})

# Each private folder is a floor. It sees the public headers and the floors that it stands on, so an
# include in any other direction does not compile.
list(TRANSFORM public_headers PREPEND core/)
macro(lockstep_floor name)
  file(GLOB sources CONFIGURE_DEPENDS ${name}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "capture\\.cpp$")
  add_library(lockstep_${name} OBJECT ${sources})
  lockstep_include_root(lockstep_${name} core/${name} ${public_headers})
  lockstep_use_torch(lockstep_${name})
  target_link_libraries(lockstep_${name} PUBLIC lockstep_comm lockstep_io lockstep_nn)
  foreach(below ${ARGN})
    target_link_libraries(lockstep_${name} PUBLIC lockstep_${below})
  endforeach()
  list(APPEND core_floors ${name})
endmacro()

lockstep_floor(tensors)
lockstep_floor(autograd tensors)
lockstep_floor(model autograd)
lockstep_floor(params model)
lockstep_floor(backward params)
lockstep_floor(checkpoint backward)
lockstep_floor(diagnose backward)
lockstep_floor(loader backward)
lockstep_floor(optim backward)
lockstep_floor(parallel backward)
lockstep_floor(transform backward)
set(core_floors ${core_floors} PARENT_SCOPE)

target_link_libraries(lockstep_checkpoint PRIVATE lockstep_json)
target_link_libraries(lockstep_diagnose PRIVATE lockstep_json)

if(TARGET torch_cuda)
  target_sources(lockstep_transform PRIVATE transform/capture.cpp)
  set_source_files_properties(transform/capture.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
else()
  target_sources(lockstep_transform PRIVATE transform/no_capture.cpp)
endif()

# Without errno the square root vectorises, and without contraction all processors round alike.
set_source_files_properties(
  optim/adamw_kernel.cpp PROPERTIES COMPILE_OPTIONS "-fno-math-errno;-ffp-contract=off"
                                    SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
