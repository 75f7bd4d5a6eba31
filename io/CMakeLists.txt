lockstep_layer(io SOURCES file.cpp pickle.cpp pth.cpp safetensors.cpp state_dict.cpp PUBLIC_HEADERS tensor_file.h)
target_link_libraries(lockstep_io PRIVATE lockstep_json lockstep_xxhash)
