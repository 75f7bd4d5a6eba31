lockstep_layer(
  core
  USES comm io nn
  SOURCES distributed_data_parallel.cpp metrics.cpp nohup.cpp replica.cpp sampler.cpp
          stop_signals.cpp
          loader/batch_plan.cpp loader/batch_source.cpp
          backward/autograd.cpp backward/coordinator.cpp backward/direct_linear.cpp
          backward/engine.cpp backward/gradient.cpp backward/operators.cpp backward/reducer.cpp
          backward/saved_tensors.cpp backward/weight_casts.cpp
          params/block_bucket.cpp params/block_call.cpp params/broadcast.cpp params/bucket.cpp
          params/buffer_pool.cpp params/buffers.cpp params/fully_sharded.cpp params/layout.cpp
          params/parameter_state.cpp params/replicated.cpp params/sharded_optimizer.cpp
          params/storage.cpp params/tensor_shard.cpp params/unshard.cpp
          optim/adamw_sgd.cpp optim/ema.cpp optim/loss_scaler.cpp optim/master_weights.cpp
          optim/optimizer.cpp optim/schedule.cpp
          checkpoint/archive.cpp checkpoint/checkpoints.cpp checkpoint/folder.cpp
          checkpoint/match_weights.cpp checkpoint/param_groups.cpp checkpoint/stock_optimizers.cpp
          checkpoint/rollback.cpp checkpoint/weights.cpp
          transform/activation_checkpointing.cpp transform/autocast.cpp transform/batch_norm.cpp
          transform/buffer_snapshot.cpp transform/cuda_batch_norm.cpp transform/cuda_graphs.cpp
          transform/differentiable_collectives.cpp
          transform/differentiable_sum.cpp transform/forward_state.cpp transform/sync_batch_norm.cpp
          diagnose/checksums.cpp diagnose/devices.cpp diagnose/drift.cpp diagnose/foreign_leaves.cpp
          diagnose/model_warnings.cpp diagnose/non_finite.cpp diagnose/port_check.cpp
          diagnose/port_warnings.cpp diagnose/same_data.cpp diagnose/same_model.cpp
          diagnose/timestamp.cpp diagnose/trace.cpp
  PUBLIC_HEADERS activation_checkpointing.h archive.h batch_plan.h checkpoints.h cuda_graphs.h
                 data_loader.h devices.h differentiable_collectives.h distributed_data_parallel.h ema.h metrics.h
                 optimizer.h port_check.h precision.h rollback.h sampler.h schedule.h
                 stop_signals.h sync_batch_norm.h trace.h weights.h)
target_link_libraries(lockstep_core PRIVATE lockstep_json)

if(TARGET torch_cuda)
  target_sources(lockstep_core PRIVATE transform/capture.cpp)
  set_source_files_properties(transform/capture.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
else()
  target_sources(lockstep_core PRIVATE transform/no_capture.cpp)
endif()

# Without errno the square root vectorises, and without contraction all processors round alike.
target_sources(lockstep_core PRIVATE optim/adamw_kernel.cpp)
set_source_files_properties(
  optim/adamw_kernel.cpp PROPERTIES COMPILE_OPTIONS "-fno-math-errno;-ffp-contract=off"
                                    SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
