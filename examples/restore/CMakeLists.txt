# A project of its own: copy this folder anywhere, and name lockstep's prefix in CMAKE_PREFIX_PATH.
cmake_minimum_required(VERSION 3.24)
project(restore CXX)

find_package(lockstep 0.2 REQUIRED)
add_executable(restore restore.cpp)
target_link_libraries(restore PRIVATE lockstep::trainer)
