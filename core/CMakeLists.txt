lockstep_layer(
  core
  USES comm io nn
  SOURCES activation_checkpointing.cpp archive.cpp autograd.cpp block_sharding.cpp bucket.cpp
          checkpoint_folder.cpp checkpoints.cpp checksums.cpp data_loader.cpp devices.cpp
          direct_linear.cpp distributed_data_parallel.cpp ema.cpp health.cpp metrics.cpp
          optimizer.cpp part.cpp passes.cpp port_check.cpp precision.cpp reducer.cpp replica.cpp
          sampler.cpp schedule.cpp stock_optimizers.cpp stop_signals.cpp sync_batch_norm.cpp
          timestamp.cpp trace.cpp weights.cpp
  PUBLIC_HEADERS activation_checkpointing.h archive.h checkpoints.h data_loader.h devices.h
                 distributed_data_parallel.h ema.h metrics.h optimizer.h port_check.h precision.h
                 sampler.h schedule.h stop_signals.h sync_batch_norm.h trace.h weights.h)
target_link_libraries(lockstep_core PRIVATE lockstep_json)
