lockstep_layer(
  nn
  SOURCES layers.cpp module.cpp row_seeds.cpp script_module.cpp
  PUBLIC_HEADERS as_block.h block.h layers.h module.h row_seeds.h script_module.h)
# The operators' code is in their own library, so this takes only their headers.
lockstep_include_root(lockstep_nn ops)
