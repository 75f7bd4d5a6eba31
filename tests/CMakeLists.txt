# The C++ tests use GoogleTest, on real ranks where they need them. The Python ones run the programs
# as a user would, and compare with PyTorch, timm, Pillow and transformers.
find_package(GTest CONFIG QUIET)
find_library(LOCKSTEP_RAPIDCHECK rapidcheck)
if(NOT GTest_FOUND OR NOT LOCKSTEP_RAPIDCHECK)
  message(NOTICE "lockstep: GoogleTest or rapidcheck was not found, so there are no tests.")
  return()
endif()

# Tests spend their time in the library, so they are not worth optimising.
add_compile_options(-O0)
lockstep_precompile(lockstep_test_pch <gmock/gmock.h>)
target_link_libraries(lockstep_test_pch PRIVATE GTest::gmock)

function(lockstep_test_program name)
  add_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE lockstep_internal lockstep_fmt GTest::gmock)
  target_precompile_headers(${name} REUSE_FROM lockstep_test_pch)
  add_dependencies(lockstep_tests ${name})
endfunction()

# Tests run side by side, where a thread that spins takes the core of the one that it waits for.
set(environment
    OMP_WAIT_POLICY=passive
    "LOCKSTEP_REFERENCE=${CMAKE_CURRENT_SOURCE_DIR}/reference" "LOCKSTEP_TIMEOUT_S=120"
    "LOCKSTEP_BUILD_DIR=${PROJECT_BINARY_DIR}" "RC_PARAMS=seed=1 max_success=40"
    OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm)
function(lockstep_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" TIMEOUT 900 SKIP_RETURN_CODE 77)
endfunction()

# A test that uses GPUs. `ctest -L gpu` picks these.
function(lockstep_gpu_test name)
  lockstep_test(${name} ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS gpu FAIL_REGULAR_EXPRESSION "simulated GPU: ")
endfunction()

# Writes on-gpus/PROGRAM, which runs that program on real GPUs, or else on simulated ones.
set(on_gpus ${CMAKE_CURRENT_BINARY_DIR}/on-gpus)
function(lockstep_on_gpus)
  file(READ ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/support/on-gpus.in template)
  foreach(target ${ARGN})
    string(REPLACE @program@ $<TARGET_FILE:${target}> script "${template}")
    file(GENERATE OUTPUT ${on_gpus}/${target} CONTENT "${script}"
         FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
  endforeach()
endfunction()
# A build folder may have been a CUDA one before.
file(REMOVE_RECURSE ${on_gpus})

# Without LibTorch, so that it also runs under ThreadSanitizer.
add_executable(control_tests launcher/binding_test.cpp launcher/launch_test.cpp
                             launcher/placement_test.cpp comm/control_test.cpp io/terminal_test.cpp)
set_target_properties(control_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(control_tests PRIVATE lockstep_control lockstep_files lockstep_launcher GTest::gmock_main)
add_dependencies(lockstep_tests control_tests lockstep-run)
lockstep_test(control control_tests)

lockstep_test_program(
  unit_tests support/unit_main.cpp core/sampler_test.cpp io/tensor_file_test.cpp
  models/dropout_test.cpp models/fused_test.cpp models/language_test.cpp models/real_sizes_test.cpp
  models/scan_test.cpp models/vmamba_test.cpp nn/module_test.cpp)
if(TARGET torch_cuda)
  target_sources(unit_tests PRIVATE simulator/operators_test.cpp)
endif()
lockstep_test(unit unit_tests --gtest_filter=-Gpu*)

lockstep_test_program(
  rank_tests support/ranks_main.cpp comm/collectives_test.cpp
  core/activation_checkpointing_test.cpp core/buffers_test.cpp core/checkpoints_test.cpp
  core/cuda_graphs_test.cpp core/data_parallel_test.cpp core/data_parallel_draws_test.cpp
  core/data_parallel_stops_test.cpp core/drift_test.cpp core/freeing_test.cpp core/gpu_test.cpp
  core/gradients_test.cpp core/guards_test.cpp core/hooks_test.cpp core/idioms_test.cpp
  core/kit_test.cpp core/loader_test.cpp core/optimizer_test.cpp core/porting_test.cpp
  core/sharded_gradients_test.cpp core/sharding_test.cpp core/weighing_test.cpp)
target_sources(rank_tests PRIVATE core/programs/draw.cpp core/programs/loop.cpp
                                  core/programs/model.cpp core/programs/on_ranks.cpp
                                  core/programs/one_process.cpp core/programs/programs_test.cpp)
target_link_libraries(rank_tests PRIVATE ${LOCKSTEP_RAPIDCHECK})
foreach(ranks 1 2 3)
  foreach(backend shm late)
    lockstep_test(ranks.${backend}.${ranks} lockstep-run -n ${ranks} $<TARGET_FILE:rank_tests> ${backend})
  endforeach()
  if(MPI_C_FOUND)
    lockstep_test(ranks.mpi.${ranks} ${MPIEXEC_EXECUTABLE} -n ${ranks} --bind-to none $<TARGET_FILE:rank_tests> mpi)
  endif()
endforeach()
lockstep_test(programs ${CMAKE_COMMAND} -E env "RC_PARAMS=seed=2 max_success=1000"
              $<TARGET_FILE:lockstep-run> -n 2 $<TARGET_FILE:rank_tests> shm --gtest_filter=RandomPrograms.*)

if(TARGET lockstep-simulate)
  add_subdirectory(simulator)
  lockstep_on_gpus(unit_tests rank_tests)
  lockstep_gpu_test(unit.gpu ${on_gpus}/unit_tests --gtest_filter=Gpu*)
  foreach(ranks 1 2 3)
    lockstep_gpu_test(ranks.nccl.${ranks} lockstep-run -n ${ranks} ${on_gpus}/rank_tests nccl)
  endforeach()
elseif(TARGET torch_cuda)
  # Without the simulator, these are skipped where there are too few GPUs.
  foreach(ranks 1 2 3)
    lockstep_gpu_test(ranks.nccl.${ranks} lockstep-run -n ${ranks} $<TARGET_FILE:rank_tests> nccl)
  endforeach()
endif()

if(NOT LOCKSTEP_TRAINER)
  return()
endif()

lockstep_test_program(trainer_tests support/unit_main.cpp data/prefetch_test.cpp trainer/config_test.cpp)
target_sources(trainer_tests PRIVATE trainer/progress_test.cpp)
target_link_libraries(trainer_tests PRIVATE lockstep_trainer_internal)
lockstep_test(trainer trainer_tests --gtest_filter=-Gpu*)

target_sources(rank_tests PRIVATE data/loader_test.cpp)
target_link_libraries(rank_tests PRIVATE lockstep_data_internal)

lockstep_test_program(scenarios comm/scenarios.cpp)
lockstep_test_program(whole_process comm/whole_process.cpp)
if(MPI_C_FOUND)
  lockstep_test_program(own_mpi comm/own_mpi.cpp)
  target_link_libraries(own_mpi PRIVATE MPI::MPI_C)
endif()
lockstep_test_program(probe support/probe.cpp)
target_link_libraries(probe PRIVATE lockstep_trainer_internal)
add_executable(own_parts support/own_parts.cpp)
set_target_properties(own_parts PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(own_parts PRIVATE lockstep::trainer lockstep_fmt GTest::gmock)
target_precompile_headers(own_parts REUSE_FROM lockstep_test_pch)
add_library(bad_disk MODULE support/bad_disk.cpp)
# It has to export the calls that it replaces.
set_target_properties(bad_disk PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
                                          CXX_VISIBILITY_PRESET default)
target_link_libraries(bad_disk PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(lockstep_tests bad_disk own_parts trainer lockstep_examples)
add_subdirectory(ports)

if(TARGET lockstep-simulate)
  lockstep_on_gpus(trainer_tests trainer scenarios after gan grpo own_model resumable self_play)
  lockstep_on_gpus(own_parts restore before porting_after porting_before porting_shares)
  lockstep_gpu_test(trainer.gpu ${on_gpus}/trainer_tests --gtest_filter=Gpu*)
endif()

option(LOCKSTEP_FUZZ "Define the fuzzer, which needs Clang" OFF)
if(LOCKSTEP_FUZZ)
  add_subdirectory(fuzz)
endif()

find_program(LOCKSTEP_PYTHON python3 DOC "A Python with the packages of env/python.yml")
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */test_*.py)
foreach(module ${modules})
  string(REGEX REPLACE "/test_(.*)\\.py" ".\\1" name ${module})
  set(pytest ${LOCKSTEP_PYTHON} -m pytest -q -ra -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/${module})
  file(STRINGS ${module} needs_cpu_build REGEX "^pytestmark = pytest.mark.cpu_build")
  # The wheel's tests run with the Python of env/wheel.yml.
  if(name MATCHES "^wheel" OR (name MATCHES "^python" AND NOT TARGET lockstep_python))
    continue()
  elseif(NOT TARGET lockstep-simulate)
    if(NOT name MATCHES "simulator|gpu")
      lockstep_test(${name} ${pytest})
    endif()
  elseif(needs_cpu_build)
    continue()
  elseif(name MATCHES "^(comm|examples|ports|simulator|trainer)")
    lockstep_gpu_test(${name} ${pytest})
  elseif(NOT name MATCHES "^package") # That builds the project anew, which a CPU build covers.
    lockstep_test(${name} ${pytest})
  endif()
endforeach()
