cmake_minimum_required(VERSION 3.24)
project(
  lockstep
  VERSION 0.2.0
  DESCRIPTION "Distributed data-parallel training for LibTorch"
  LANGUAGES C CXX)

option(LOCKSTEP_TRAINER "Build the trainer program" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_TESTS "Define the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_SIMULATOR "Build the simulated GPUs, if LibTorch has CUDA" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_MPI "Use MPI, if it is found" ON)
set(LOCKSTEP_PACKAGE_PYTHON "" CACHE FILEPATH "The Python to build the package for, if any")

include(GNUInstallDirs)
include(cmake/python.cmake)
include(cmake/dependencies.cmake)
include(cmake/compiler.cmake)
include(cmake/layers.cmake)

add_library(lockstep SHARED)
add_library(lockstep::lockstep ALIAS lockstep)
target_compile_features(lockstep PUBLIC cxx_std_20)
lockstep_include_root(lockstep lockstep.h)

add_subdirectory(launcher)
add_subdirectory(io)
add_subdirectory(comm)
add_subdirectory(ops)
add_subdirectory(nn)
add_subdirectory(core)
add_subdirectory(models)
lockstep_assemble(lockstep launcher files control comm io nn core ${core_floors} models USES lockstep_ops)

if(LOCKSTEP_SIMULATOR AND TARGET torch_cuda)
  add_subdirectory(simulator)
endif()

if(LOCKSTEP_PACKAGE_PYTHON)
  add_subdirectory(python)
endif()

if(LOCKSTEP_TRAINER AND SKBUILD)
  lockstep_leave_out_trainer_without_its_libraries()
endif()
if(LOCKSTEP_TRAINER)
  add_subdirectory(data)
  add_subdirectory(trainer)
endif()

if(LOCKSTEP_TESTS)
  enable_testing()
  add_custom_target(lockstep_tests)
  add_custom_target(lockstep_benchmarks)
  add_subdirectory(examples EXCLUDE_FROM_ALL)
  add_subdirectory(bench EXCLUDE_FROM_ALL)
  add_subdirectory(tests EXCLUDE_FROM_ALL)
endif()

include(cmake/package.cmake)
