find_package(Boost 1.69 CONFIG QUIET COMPONENTS context)
if(NOT Boost_FOUND)
  message(NOTICE "lockstep: Boost.Context was not found, so there is no simulator of GPUs.")
  return()
endif()

lockstep_layer(simulator_settings NO_TORCH SOURCES report.cpp settings.cpp)
target_link_libraries(lockstep_simulator_settings PUBLIC lockstep_fmt)

# The parts that need neither LibTorch nor a simulated process, which the tests link directly.
lockstep_layer(simulator_engines NO_TORCH
               SOURCES kernels/grid.cpp kernels/shared_memory.cpp machine/access.cpp machine/races.cpp)
target_link_libraries(lockstep_simulator_engines PUBLIC Boost::context lockstep_fmt)
target_include_directories(lockstep_simulator_engines SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
# Kernels read threadIdx all the time, and a preloaded library may use the fast kind of TLS.
target_compile_options(lockstep_simulator_engines PRIVATE -ftls-model=initial-exec)

add_library(
  lockstep_simulator MODULE
  api/devices.cpp api/files.cpp api/graphs.cpp api/kernels.cpp api/libraries.cpp api/memory.cpp api/nccl.cpp
  api/streams.cpp
  kernels/own_kernels.cpp kernels/registry.cpp
  machine/gpus.cpp machine/interconnect.cpp machine/memory.cpp machine/streams.cpp
  operators/attention.cpp operators/convolution.cpp operators/cpu_call.cpp operators/dispatch.cpp
  operators/layers.cpp operators/normalization.cpp operators/recurrent.cpp operators/tensors.cpp)
set_source_files_properties(kernels/own_kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
                            SKIP_PRECOMPILE_HEADERS ON
                            COMPILE_OPTIONS "-ftls-model=initial-exec;-fno-strict-aliasing")
lockstep_include_root(lockstep_simulator ops)
target_include_directories(lockstep_simulator SYSTEM PRIVATE ${LOCKSTEP_NCCL_INCLUDE_DIR})
target_link_libraries(lockstep_simulator PRIVATE lockstep_launcher lockstep_simulator_engines
                                                 lockstep_simulator_settings torch)

# It has the driver's name, since LibTorch opens that by itself. So it gets a folder of its own,
# where no other program can take it for the driver.
set(folder ${CMAKE_INSTALL_LIBDIR}/lockstep/simulator)
set_target_properties(
  lockstep_simulator PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 UNITY_BUILD_BATCH_SIZE 14
                                LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
target_link_options(lockstep_simulator PRIVATE LINKER:-soname,libcuda.so.1)

add_executable(lockstep-simulate main.cpp)
cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${CMAKE_INSTALL_BINDIR} OUTPUT_VARIABLE from_program)
target_compile_definitions(lockstep-simulate PRIVATE LOCKSTEP_SIMULATOR_DIR="${from_program}")
target_link_libraries(lockstep-simulate PRIVATE lockstep_job lockstep_json lockstep_launcher
                                                lockstep_simulator_settings)
add_dependencies(lockstep-simulate lockstep_simulator)

install(TARGETS lockstep-simulate)
install(TARGETS lockstep_simulator LIBRARY DESTINATION ${folder})
