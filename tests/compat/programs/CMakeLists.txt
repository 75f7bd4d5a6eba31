# A user's project. It changes only by an upgrade step of CHANGELOG.md.
cmake_minimum_required(VERSION 3.24)
project(compat CXX)

find_package(lockstep 0.1 REQUIRED)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options(-O0 -Wall -Wextra -Wno-missing-field-initializers)

add_executable(library main.cpp checkpoints.cpp files.cpp group.cpp language_models.cpp layers.cpp
                       loader.cpp options.cpp training.cpp vision_models.cpp)
set_target_properties(library PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(library PRIVATE lockstep::lockstep)

add_executable(own_trainer own_trainer.cpp)
target_link_libraries(own_trainer PRIVATE lockstep::trainer)
