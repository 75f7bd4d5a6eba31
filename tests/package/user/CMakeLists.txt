# A user's project. With GIT it fetches lockstep from there, and otherwise finds an installed one.
cmake_minimum_required(VERSION 3.24)
project(user CXX)

if(GIT)
  include(FetchContent)
  FetchContent_Declare(lockstep GIT_REPOSITORY ${GIT} GIT_TAG main)
  FetchContent_MakeAvailable(lockstep)
else()
  find_package(lockstep 0.1 REQUIRED)
  add_executable(own_model own_model.cpp)
  target_link_libraries(own_model PRIVATE lockstep::trainer)
  # Every installed header has to stand on the installed ones alone.
  get_target_property(include_dir lockstep::lockstep INTERFACE_INCLUDE_DIRECTORIES)
  file(GLOB_RECURSE headers ${include_dir}/lockstep/*.h)
  list(TRANSFORM headers REPLACE "(.+)" "#include \"\\1\"\n")
  file(WRITE ${PROJECT_BINARY_DIR}/headers.cpp ${headers} "
#if LOCKSTEP_VERSION != ${lockstep_VERSION_MAJOR} * 10000 + ${lockstep_VERSION_MINOR} * 100 + ${lockstep_VERSION_PATCH}
#error The version macro is not the version of the package.
#endif
")
  target_sources(own_model PRIVATE ${PROJECT_BINARY_DIR}/headers.cpp)
endif()

add_executable(after after.cpp)
target_link_libraries(after PRIVATE lockstep::lockstep)
