# The package. In the build tree, python/ is a folder for PYTHONPATH with links to the sources. A
# wheel has the whole installed tree inside the package.
set(Python_EXECUTABLE ${LOCKSTEP_PACKAGE_PYTHON})
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_path(LOCKSTEP_PYBIND11_INCLUDE_DIR pybind11/pybind11.h REQUIRED
          HINTS ${python_torch_dir}/include ${Python_SITELIB}/pybind11/include ${python_prefix}/include)

set(package ${CMAKE_CURRENT_BINARY_DIR}/lockstep)
Python_add_library(lockstep_python MODULE WITH_SOABI binding/model.cpp binding/module.cpp
                   binding/parallel.cpp binding/process.cpp binding/training.cpp binding/wording.cpp)
lockstep_use_torch(lockstep_python)
target_include_directories(lockstep_python SYSTEM PRIVATE ${LOCKSTEP_PYBIND11_INCLUDE_DIR})
target_link_libraries(lockstep_python PRIVATE lockstep ${python_torch_dir}/lib/libtorch_python.so)
add_dependencies(lockstep_python lockstep-run)
# CMake would define a macro that the precompiled header lacks.
set_target_properties(lockstep_python PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${package}
                      DEFINE_SYMBOL "" INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR}")

configure_file(_build.py.in ${package}/_build.py @ONLY)
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.py lockstep/*.py*)
foreach(source ${sources})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${CMAKE_CURRENT_BINARY_DIR}/${source} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_BINARY_DIR}/bin ${package}/bin SYMBOLIC)

if(SKBUILD)
  install(TARGETS lockstep_python DESTINATION .)
  install(FILES ${package}/_build.py DESTINATION .)
  install(FILES lockstep_programs.py DESTINATION ${SKBUILD_PLATLIB_DIR})
endif()
