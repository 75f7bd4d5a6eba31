# Compiler settings for everything in this project, and the precompiled header.

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  find_program(LOCKSTEP_CCACHE ccache)
  if(LOCKSTEP_CCACHE)
    set(CMAKE_CXX_COMPILER_LAUNCHER ${LOCKSTEP_CCACHE} sloppiness=pch_defines,time_macros)
  endif()
endif()

set(CMAKE_CXX_STANDARD 20)
# CMake before 3.25.2 cannot ask nvcc for C++20, which LibTorch's later headers need.
set(CMAKE_CUDA_STANDARD 17)
if(Torch_VERSION VERSION_GREATER_EQUAL 2.12)
  set(CMAKE_CUDA_STANDARD 20)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# The libraries export only what the headers mark with LOCKSTEP_API.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# Even with a precompiled header, LibTorch costs every source file seconds of template
# instantiation. Compiling several files as one pays that once.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 14)
endif()

# The build tree has the shape of an installed one, so programs find their files the same way.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

# LibTorch is published with NDEBUG, which changes the layout of at::RecordFunction. So a debug build
# of lockstep needs it too, or it would not see the operators that use or cast a weight.
add_compile_definitions(NDEBUG)

# A project that fetches lockstep may have no build type, and unoptimised kernels are many times
# slower. This option reaches only the targets of lockstep's own folders.
add_compile_options($<$<CONFIG:>:-O2>)

# All targets get -fPIC and -pthread, or they could not share one precompiled header.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-fPIC;-pthread;-Wall;-Wextra;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fPIC>"
  "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:SHELL:-Xclang -fno-pch-timestamp>")

# A precompiled header is tied to its optimisation level, so the tests compile it once more.
function(lockstep_precompile target)
  add_library(${target} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/pch.cpp)
  target_link_libraries(${target} PRIVATE torch lockstep_fmt)
  target_precompile_headers(${target} PRIVATE <torch/torch.h> <fmt/format.h> <fmt/ranges.h>
                            <filesystem> ${ARGN})
endfunction()
lockstep_precompile(lockstep_pch)

function(lockstep_use_torch target)
  target_link_libraries(${target} PRIVATE torch lockstep_fmt)
  target_precompile_headers(${target} REUSE_FROM lockstep_pch)
endfunction()
