lockstep_layer(nn SOURCES layers.cpp module.cpp PUBLIC_HEADERS block.h layers.h module.h)
