# The parsers are compiled once more, with the coverage that guides libFuzzer.
set(parsers
    data/images/decode.cpp data/images/exif.cpp data/images/resize.cpp data/tokens.cpp
    io/file.cpp io/pickle.cpp io/pth.cpp io/safetensors.cpp trainer/config/entries.cpp
    trainer/config/keys.cpp trainer/config/load.cpp trainer/config/values.cpp)
list(TRANSFORM parsers PREPEND ${PROJECT_SOURCE_DIR}/)

find_package(PNG REQUIRED)
find_package(libjpeg-turbo CONFIG REQUIRED)
find_package(yaml-cpp CONFIG REQUIRED)
lockstep_test_program(fuzz fuzz.cpp)
target_include_directories(fuzz PRIVATE $<TARGET_PROPERTY:lockstep_trainer,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(fuzz PRIVATE lockstep_json lockstep_xxhash yaml-cpp::yaml-cpp PNG::PNG
                                   libjpeg-turbo::turbojpeg ${LOCKSTEP_WEBP_LIBRARY})
target_sources(fuzz PRIVATE ${parsers})
target_compile_options(fuzz PRIVATE -fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp)
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
