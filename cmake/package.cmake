# The installed tree, find_package(lockstep), and the archive.

include(CMakePackageConfigHelpers)
set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/lockstep)

install(TARGETS lockstep lockstep_ops EXPORT lockstep INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES export.h lockstep.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lockstep)
install(FILES LICENSE README.md DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/lockstep)
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/lockstep)
install(EXPORT lockstep NAMESPACE lockstep:: FILE lockstepTargets.cmake DESTINATION ${config_dir})

configure_file(cmake/lockstepConfig.cmake.in package/lockstepConfig.cmake @ONLY)
write_basic_package_version_file(package/lockstepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${config_dir})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
  set(CPACK_PACKAGE_FILE_NAME lockstep-${PROJECT_VERSION}-libtorch-${Torch_VERSION})
  include(CPack)
endif()
