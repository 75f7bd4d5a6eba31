# What the library needs. The trainer and the tests find their own dependencies.

find_package(Torch 2.10 REQUIRED)
find_package(Threads REQUIRED)

# The headers of a header-only library, as the target lockstep_<name>.
function(lockstep_find_headers name header package)
  find_path(LOCKSTEP_${name}_INCLUDE_DIR ${header} HINTS ${TORCH_INCLUDE_DIRS})
  if(NOT LOCKSTEP_${name}_INCLUDE_DIR AND SKBUILD AND ARGN)
    lockstep_fetch(source ${ARGN})
    find_path(LOCKSTEP_${name}_INCLUDE_DIR ${header} PATHS ${source} ${source}/include NO_DEFAULT_PATH)
  endif()
  if(NOT LOCKSTEP_${name}_INCLUDE_DIR)
    message(FATAL_ERROR "lockstep needs <${header}>. Install ${package}, or set "
                        "LOCKSTEP_${name}_INCLUDE_DIR to the folder that holds it.")
  endif()
  add_library(lockstep_${name} INTERFACE)
  target_include_directories(lockstep_${name} SYSTEM INTERFACE ${LOCKSTEP_${name}_INCLUDE_DIR})
endfunction()

lockstep_find_headers(fmt fmt/format.h "libfmt-dev (Debian) or fmt (conda-forge)")
lockstep_find_headers(json nlohmann/json.hpp "nlohmann-json3-dev (Debian) or nlohmann_json (conda-forge)"
                      nlohmann/json v3.11.3 9cca280a4d0ccf0c08f47a99aa71d1b0e52f8d03)
lockstep_find_headers(xxhash xxhash.h "libxxhash-dev (Debian) or xxhash (conda-forge)"
                      Cyan4973/xxHash v0.8.2 bbb27a5efb85b92a0486cf361a8635715a53f6ba)

# PyTorch's own packages have fmt's headers only. Its library saves seconds on every source file.
find_library(LOCKSTEP_fmt_LIBRARY fmt PATHS ${LOCKSTEP_fmt_INCLUDE_DIR}/../lib NO_DEFAULT_PATH)
if(LOCKSTEP_fmt_LIBRARY)
  target_link_libraries(lockstep_fmt INTERFACE ${LOCKSTEP_fmt_LIBRARY})
else()
  target_compile_definitions(lockstep_fmt INTERFACE FMT_HEADER_ONLY)
endif()

find_package(hwy 1.2 CONFIG QUIET)
if(NOT hwy_FOUND AND SKBUILD)
  lockstep_fetch_highway()
endif()
if(NOT hwy_FOUND)
  message(NOTICE "lockstep: Highway 1.2 or later was not found, so VMamba's scan will be slow on the CPU.")
endif()

if(LOCKSTEP_MPI)
  find_package(MPI QUIET COMPONENTS C)
endif()
if(LOCKSTEP_MPI AND NOT MPI_C_FOUND)
  message(NOTICE "lockstep: MPI was not found. Start jobs with lockstep-run, torchrun or srun.")
endif()

if(TARGET torch_cuda)
  enable_language(CUDA)
  # It has to be the nccl.h that LibTorch was built with. PyTorch's wheels keep it next door.
  find_path(LOCKSTEP_NCCL_INCLUDE_DIR nccl.h
            HINTS ${TORCH_INSTALL_PREFIX}/../nvidia/nccl/include ${TORCH_INCLUDE_DIRS})
  if(NOT LOCKSTEP_NCCL_INCLUDE_DIR)
    message(FATAL_ERROR "This LibTorch has CUDA, so lockstep needs <nccl.h>. Set "
                        "LOCKSTEP_NCCL_INCLUDE_DIR to the folder that holds it.")
  endif()
endif()
