find_package(yaml-cpp 0.8 CONFIG REQUIRED)

lockstep_layer(
  config NO_TORCH
  USES io
  SOURCES config/entries.cpp config/keys.cpp config/load.cpp config/values.cpp)
target_link_libraries(lockstep_config PRIVATE yaml-cpp::yaml-cpp lockstep_fmt)

lockstep_layer(
  reports NO_TORCH
  USES io
  SOURCES reports/html.cpp reports/metrics_log.cpp reports/outcomes.cpp reports/progress.cpp
          reports/tensorboard.cpp)
target_link_libraries(lockstep_reports PRIVATE lockstep_fmt lockstep_json)

lockstep_layer(
  loop
  SOURCES check.cpp doctor.cpp evaluate.cpp feed.cpp memory.cpp optimizers.cpp run.cpp train.cpp
          trainer.cpp tasks/activations.cpp tasks/classifiers.cpp tasks/classify.cpp tasks/language.cpp
          tasks/torchscript.cpp
  PUBLIC_HEADERS trainer.h)
lockstep_include_root(lockstep_loop data)
target_link_libraries(lockstep_loop PRIVATE lockstep_json lockstep_xxhash)
target_include_directories(lockstep_loop PRIVATE $<TARGET_PROPERTY:lockstep,INTERFACE_INCLUDE_DIRECTORIES>)
# The library does not export these two helpers, so the trainer has its own copy.
target_sources(lockstep_loop PRIVATE ../core/diagnose/timestamp.cpp ../io/file.cpp)
set_source_files_properties(../io/file.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(lockstep_trainer SHARED)
add_library(lockstep::trainer ALIAS lockstep_trainer)
set_target_properties(lockstep_trainer PROPERTIES EXPORT_NAME trainer)
target_link_libraries(lockstep_trainer PUBLIC lockstep)
lockstep_assemble(lockstep_trainer data images config reports loop)
target_link_libraries(lockstep_trainer_internal PUBLIC lockstep_internal)

add_executable(trainer main.cpp)
target_link_libraries(trainer PRIVATE lockstep_trainer)
lockstep_use_torch(trainer)

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/lockstep)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/configs ${PROJECT_BINARY_DIR}/share/lockstep/configs SYMBOLIC)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/configs DESTINATION share/lockstep)
install(TARGETS lockstep_trainer EXPORT lockstep)
install(TARGETS trainer)
