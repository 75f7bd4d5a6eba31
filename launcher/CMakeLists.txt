lockstep_layer(launcher NO_TORCH SOURCES binding.cpp host.cpp launch.cpp placement.cpp)

if(MPI_C_FOUND AND MPIEXEC_EXECUTABLE)
  set(LOCKSTEP_MPIRUN ${MPIEXEC_EXECUTABLE})
endif()
configure_file(version.h.in ${PROJECT_BINARY_DIR}/include/lockstep_launcher/lockstep/version.h @ONLY)

lockstep_layer(job NO_TORCH USES launcher SOURCES run/job.cpp run/plan.cpp)
add_executable(lockstep-run run/main.cpp)
target_link_libraries(lockstep-run PRIVATE lockstep_job lockstep_launcher)
install(TARGETS lockstep-run)
