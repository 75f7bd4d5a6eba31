# Each layer gets an include root of its own in the build tree, which holds one link to its sources.
# A layer sees only the roots of the layers that it uses, so a wrong-way include does not compile.

function(lockstep_include_root target)
  set(root ${PROJECT_BINARY_DIR}/include/${target})
  foreach(path export.h ${ARGN})
    cmake_path(GET path PARENT_PATH parent)
    file(MAKE_DIRECTORY ${root}/lockstep/${parent})
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${path} ${root}/lockstep/${path} SYMBOLIC)
  endforeach()
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${root}>)
endfunction()

# lockstep_layer(name [NO_TORCH] [USES layer…] SOURCES file… [PUBLIC_HEADERS file…])
# Only the public headers are installed.
function(lockstep_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg NO_TORCH "" "USES;SOURCES;PUBLIC_HEADERS")
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME folder)
  add_library(lockstep_${name} OBJECT ${arg_SOURCES})
  lockstep_include_root(lockstep_${name} ${folder})
  list(TRANSFORM arg_USES PREPEND lockstep_)
  target_link_libraries(lockstep_${name} PUBLIC ${arg_USES})
  if(NOT arg_NO_TORCH)
    lockstep_use_torch(lockstep_${name})
  endif()
  install(FILES ${arg_PUBLIC_HEADERS} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lockstep/${folder})
endfunction()

# lockstep_assemble(library layer… [USES library])
# Links layers into a shared library, which exports only what is marked LOCKSTEP_API. Tests of
# private code link with LIBRARY_internal instead, which puts the layers' object files into the
# program itself.
function(lockstep_assemble library)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" USES "")
  add_library(${library}_internal INTERFACE)
  foreach(layer ${arg_UNPARSED_ARGUMENTS})
    target_link_libraries(${library} PRIVATE $<BUILD_INTERFACE:lockstep_${layer}>)
    target_include_directories(
      ${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include/lockstep_${layer}>)
    target_link_libraries(${library}_internal INTERFACE lockstep_${layer} $<TARGET_OBJECTS:lockstep_${layer}>)
  endforeach()
  target_include_directories(${library}_internal INTERFACE $<TARGET_PROPERTY:${library},INTERFACE_INCLUDE_DIRECTORIES>)
  if(arg_USES)
    target_link_libraries(${library} PUBLIC ${arg_USES})
    target_link_libraries(${library}_internal INTERFACE ${arg_USES}_internal)
  endif()

  set(script ${PROJECT_SOURCE_DIR}/cmake/only_lockstep.map)
  target_link_options(${library} PRIVATE LINKER:--version-script=${script})
  set_target_properties(${library} PROPERTIES LINK_DEPENDS ${script})
  if(NOT SKBUILD) # A wheel has no links, so it would hold the library under each of its names.
    set_target_properties(${library} PROPERTIES VERSION ${PROJECT_VERSION}
                          SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  endif()
endfunction()
