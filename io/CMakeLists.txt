# Plain files know no tensors, so that the control channel can ask which of them have stalled.
lockstep_layer(files NO_TORCH SOURCES accesses.cpp file.cpp terminal.cpp PUBLIC_HEADERS file.h terminal.h)
target_link_libraries(lockstep_files PRIVATE lockstep_fmt lockstep_xxhash)

lockstep_layer(
  io
  SOURCES pickle.cpp pth.cpp safetensors.cpp safetensors_header.cpp state_dict.cpp
  PUBLIC_HEADERS tensor_file.h)
target_link_libraries(lockstep_io PRIVATE lockstep_json)
