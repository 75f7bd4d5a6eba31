lockstep_layer(launcher NO_TORCH SOURCES host.cpp launch.cpp placement.cpp)

if(MPI_C_FOUND AND MPIEXEC_EXECUTABLE)
  set(LOCKSTEP_MPIRUN ${MPIEXEC_EXECUTABLE})
endif()
configure_file(version.h.in ${PROJECT_BINARY_DIR}/include/lockstep_launcher/lockstep/version.h @ONLY)

add_executable(lockstep-run run/job.cpp run/main.cpp run/plan.cpp)
target_link_libraries(lockstep-run PRIVATE lockstep_launcher)
install(TARGETS lockstep-run)
