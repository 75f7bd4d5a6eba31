lockstep_layer(launcher NO_TORCH SOURCES binding.cpp host.cpp launch.cpp placement.cpp)

set(version_header ${PROJECT_BINARY_DIR}/include/lockstep_launcher/lockstep/version.h)
configure_file(${PROJECT_SOURCE_DIR}/version.h.in ${version_header} @ONLY)
install(FILES ${version_header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lockstep)

lockstep_layer(job NO_TORCH USES launcher SOURCES run/job.cpp run/plan.cpp run/supervisor.cpp)
add_executable(lockstep-run run/main.cpp)
target_link_libraries(lockstep-run PRIVATE lockstep_job lockstep_launcher)
install(TARGETS lockstep-run)
