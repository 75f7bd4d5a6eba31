# What a build for Python adds: it takes LibTorch from that Python, and under pip it fetches or
# leaves out what the system lacks.

if(SKBUILD)
  set(LOCKSTEP_PACKAGE_PYTHON ${Python_EXECUTABLE})
endif()
if(NOT LOCKSTEP_PACKAGE_PYTHON)
  return()
endif()

# pip hides the user's packages from a build through variables alone, which -E ignores.
execute_process(
  COMMAND ${LOCKSTEP_PACKAGE_PYTHON} -E -c
          "import os, sys, torch; print(os.path.dirname(torch.__file__), torch.__version__, sys.prefix, torch.cuda.is_available(), sep=';', end='')"
  OUTPUT_VARIABLE answer ERROR_VARIABLE error RESULT_VARIABLE status)
if(NOT status EQUAL 0)
  message(FATAL_ERROR "lockstep is built against your own PyTorch, and ${LOCKSTEP_PACKAGE_PYTHON} has "
                      "none. Install torch first. With uv, also pass --no-build-isolation.\n${error}")
endif()
list(POP_FRONT answer python_torch_dir python_torch_version python_prefix python_has_gpu)
# Without a GPU to look at, PyTorch would list a dozen generations, some of which nvcc has dropped.
if(SKBUILD AND NOT python_has_gpu AND NOT DEFINED ENV{TORCH_CUDA_ARCH_LIST})
  set(TORCH_CUDA_ARCH_LIST "7.5 8.0 9.0+PTX")
endif()
if(EXISTS ${python_torch_dir}/share/cmake/Torch)
  list(PREPEND CMAKE_PREFIX_PATH ${python_torch_dir})
elseif(SKBUILD) # conda-forge keeps LibTorch in the environment itself.
  list(PREPEND CMAKE_PREFIX_PATH ${python_prefix})
endif()

# Sets `folder` to a checkout of a GitHub repository's tag, or to nothing if that cannot be had or is
# not the expected commit. Unlike FetchContent, it lets the build go on without.
function(lockstep_fetch folder repository tag commit)
  set(source ${PROJECT_BINARY_DIR}/fetched/${commit})
  if(NOT EXISTS ${source})
    message(NOTICE "lockstep: fetching ${repository} ${tag}.")
    execute_process(COMMAND git -c advice.detachedHead=false clone --quiet --depth 1 --branch ${tag}
                            https://github.com/${repository} ${source} TIMEOUT 300)
  endif()
  execute_process(COMMAND git -C ${source} rev-parse HEAD OUTPUT_VARIABLE found ERROR_QUIET)
  if(found MATCHES ^${commit})
    set(${folder} ${source} PARENT_SCOPE)
  endif()
endfunction()

macro(lockstep_fetch_highway)
  lockstep_fetch(highway google/highway 1.4.0 2607d3b5b0113992fe84d3848859eae13b3b52c1)
  if(highway)
    foreach(part CONTRIB EXAMPLES INSTALL TESTS)
      set(HWY_ENABLE_${part} OFF CACHE BOOL "")
    endforeach()
    add_subdirectory(${highway} highway EXCLUDE_FROM_ALL)
    add_library(hwy::hwy ALIAS hwy)
    set(hwy_FOUND TRUE)
  endif()
endmacro()

function(lockstep_leave_out_trainer_without_its_libraries)
  set(absent)
  foreach(package PNG "TIFF;4.5" ZLIB "libjpeg-turbo;3;CONFIG" "yaml-cpp;0.8;CONFIG")
    find_package(${package} QUIET)
    list(GET package 0 name)
    if(NOT ${name}_FOUND)
      list(APPEND absent ${name})
    endif()
  endforeach()
  foreach(name webp utf8proc)
    find_library(${name}_library ${name} NO_CACHE)
    if(NOT ${name}_library)
      list(APPEND absent ${name})
    endif()
  endforeach()
  if(absent)
    list(JOIN absent ", " absent)
    message(NOTICE "lockstep: there is no trainer program, since these were not found: ${absent}.")
    set(LOCKSTEP_TRAINER OFF PARENT_SCOPE)
  endif()
endfunction()
