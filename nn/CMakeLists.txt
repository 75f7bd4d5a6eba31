lockstep_layer(
  nn
  SOURCES layers.cpp module.cpp script_module.cpp
  PUBLIC_HEADERS as_block.h block.h layers.h module.h script_module.h)
