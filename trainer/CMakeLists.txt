find_package(yaml-cpp 0.8 CONFIG REQUIRED)
find_package(ZLIB REQUIRED)
find_library(LOCKSTEP_UTF8PROC_LIBRARY utf8proc REQUIRED)

lockstep_layer(
  config NO_TORCH
  SOURCES config/entries.cpp config/job_config.cpp config/settings.cpp config/unknown_keys.cpp
          config/values.cpp config/variables.cpp
  PUBLIC_HEADERS config.h)
target_link_libraries(lockstep_config PRIVATE yaml-cpp::yaml-cpp lockstep_fmt)

lockstep_layer(
  reports NO_TORCH
  SOURCES reports/charts.cpp reports/metrics_log.cpp reports/page.cpp reports/progress.cpp
          reports/summary.cpp reports/tensorboard.cpp reports/terminal.cpp
  PUBLIC_HEADERS record.h)
target_link_libraries(lockstep_reports PRIVATE lockstep_fmt lockstep_json)

lockstep_layer(
  loop
  SOURCES image_keys.cpp task.cpp trainer.cpp reports/section.cpp
          callbacks/best_weights.cpp callbacks/logging.cpp callbacks/report.cpp
          commands/activations.cpp commands/check.cpp commands/doctor.cpp commands/evaluate.cpp
          commands/memory.cpp commands/train.cpp
          run/fingerprint.cpp run/job_definition.cpp run/means.cpp run/micro_batches.cpp
          run/optimizers.cpp run/output_folder.cpp run/parameters.cpp run/resume.cpp
          run/run_context.cpp run/samples.cpp run/signals.cpp run/split.cpp run/step_runner.cpp
          run/stored_run.cpp run/training_loop.cpp run/validation.cpp
  PUBLIC_HEADERS callback.h context.h image_keys.h metric.h model.h rewards.h task.h trainer.h)
target_link_libraries(lockstep_loop PRIVATE lockstep_json)
file(RELATIVE_PATH prefix_from_library /prefix/${CMAKE_INSTALL_LIBDIR} /prefix)
target_compile_definitions(lockstep_loop PRIVATE LOCKSTEP_PREFIX_FROM_LIBRARY="${prefix_from_library}")

# Each folder of tasks/ compiles as one unit. It is a task, or what several tasks have in common.
file(GLOB task_sources CONFIGURE_DEPENDS tasks/*/*.cpp)
lockstep_layer(tasks SOURCES ${task_sources})
target_link_libraries(lockstep_tasks PRIVATE lockstep_json ZLIB::ZLIB ${LOCKSTEP_UTF8PROC_LIBRARY})
set_target_properties(lockstep_tasks PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source ${task_sources})
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME task)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${task})
endforeach()

set(layers config reports loop tasks)
foreach(layer ${layers})
  target_include_directories(lockstep_${layer} PRIVATE $<TARGET_PROPERTY:lockstep,INTERFACE_INCLUDE_DIRECTORIES>
                                                       ${PROJECT_BINARY_DIR}/include/lockstep_datasets)
endforeach()

add_library(lockstep_trainer SHARED)
add_library(lockstep::trainer ALIAS lockstep_trainer)
set_target_properties(lockstep_trainer PROPERTIES EXPORT_NAME trainer)
lockstep_assemble(lockstep_trainer ${layers} USES lockstep_data)
# It finds share/ by a fixed path from itself, so the build tree has the layout of an installation.
set_target_properties(lockstep_trainer PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR})

add_executable(trainer main.cpp)
target_link_libraries(trainer PRIVATE lockstep_trainer)
lockstep_use_torch(trainer)

# The language tasks start their Python under this program.
add_executable(keeper keeper/main.cpp)
set_target_properties(keeper PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec/lockstep
                                        INSTALL_RPATH "$ORIGIN/../../${CMAKE_INSTALL_LIBDIR}")
add_dependencies(lockstep_trainer keeper)
install(TARGETS keeper DESTINATION libexec/lockstep)

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/lockstep)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/configs ${PROJECT_BINARY_DIR}/share/lockstep/configs SYMBOLIC)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/configs DESTINATION share/lockstep)
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/python ${PROJECT_BINARY_DIR}/share/lockstep/python SYMBOLIC)
install(DIRECTORY python DESTINATION share/lockstep FILES_MATCHING PATTERN *.py PATTERN __pycache__ EXCLUDE)
# A build that ./run made uses the checkout's own Python, which is set up when it is first needed.
if(LOCKSTEP_PYTHON STREQUAL "${PROJECT_SOURCE_DIR}/.env/python/bin/python")
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/env/python ${PROJECT_BINARY_DIR}/share/lockstep/interpreter SYMBOLIC)
endif()
install(TARGETS lockstep_trainer EXPORT lockstep)
install(TARGETS trainer)
