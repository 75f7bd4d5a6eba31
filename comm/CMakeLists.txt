# The control channel knows no tensors. It compiles in seconds, and runs under ThreadSanitizer.
lockstep_layer(
  control NO_TORCH
  USES files launcher
  SOURCES control/call.cpp control/channel.cpp control/connections.cpp control/deferred_checks.cpp
          control/device_queue.cpp control/file_stalls.cpp control/fork.cpp control/interface.cpp
          control/introduction.cpp control/messages.cpp control/socket.cpp control/stall.cpp
          control/stragglers.cpp control/task_queue.cpp control/tcp_exchange.cpp control/watchdog.cpp
          shm/barrier.cpp shm/segment.cpp shm/shm_exchange.cpp)
target_link_libraries(lockstep_control PUBLIC Threads::Threads rt)

lockstep_layer(
  comm
  USES control
  SOURCES communicator.cpp frontend.cpp init.cpp process_exit.cpp process_group.cpp reduce.cpp
          store.cpp shm/shm.cpp
  PUBLIC_HEADERS errors.h frontend.h process_group.h site.h to_device.h)

if(MPI_C_FOUND)
  target_sources(lockstep_comm PRIVATE mpi/session.cpp mpi/transport.cpp)
  target_link_libraries(lockstep_comm PRIVATE MPI::MPI_C)
else()
  target_sources(lockstep_comm PRIVATE mpi/no_mpi.cpp)
endif()

if(TARGET torch_cuda)
  target_sources(lockstep_comm PRIVATE nccl/nccl.cpp)
  set_source_files_properties(nccl/nccl.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_include_directories(lockstep_comm SYSTEM PRIVATE ${LOCKSTEP_NCCL_INCLUDE_DIR})
else()
  target_sources(lockstep_comm PRIVATE nccl/no_nccl.cpp)
endif()
