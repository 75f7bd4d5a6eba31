lockstep_layer(
  nn
  SOURCES layers.cpp module.cpp row_seeds.cpp script_module.cpp
  PUBLIC_HEADERS as_block.h block.h layers.h module.h row_seeds.h script_module.h)

# This part goes into the library of operators, which needs it too.
lockstep_layer(products SOURCES products.cpp PUBLIC_HEADERS products.h)
