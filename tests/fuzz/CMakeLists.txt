# The parsers are compiled once more, with the coverage that guides libFuzzer.
file(GLOB parsers ${PROJECT_SOURCE_DIR}/data/images/*.cpp ${PROJECT_SOURCE_DIR}/trainer/config/*.cpp)
foreach(source data/csv.cpp io/pickle.cpp io/pth.cpp io/safetensors.cpp
               io/safetensors_header.cpp trainer/tasks/language/rows.cpp)
  list(APPEND parsers ${PROJECT_SOURCE_DIR}/${source})
endforeach()

find_package(PNG REQUIRED)
find_package(TIFF REQUIRED)
find_package(libjpeg-turbo CONFIG REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)
lockstep_test_program(fuzz fuzz.cpp)
target_include_directories(fuzz PRIVATE $<TARGET_PROPERTY:lockstep_trainer,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(fuzz PRIVATE lockstep_json lockstep_xxhash yaml-cpp::yaml-cpp PNG::PNG TIFF::TIFF
                                   libjpeg-turbo::turbojpeg lockstep_iconv ${LOCKSTEP_WEBP_LIBRARY})
target_sources(fuzz PRIVATE ${parsers})
target_compile_options(fuzz PRIVATE -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp)
# These copies come first on the command line, so the linker takes them in place of the library's.
target_link_options(fuzz PRIVATE -fsanitize=fuzzer LINKER:--allow-multiple-definition)
