# The public headers stay at the top, beside the code that vision and language models share.
lockstep_layer(
  models
  USES io nn
  SOURCES chain.cpp dropout.cpp lora.cpp mlp.cpp
          language/attention.cpp language/causal_lm.cpp language/causal_lm_config.cpp
          language/generation.cpp language/log_probs.cpp language/sampling.cpp
          language/vision_encoder.cpp
          vision/resnet.cpp vision/upernet.cpp vision/vm_unet.cpp vision/vmamba.cpp
          vision/vmamba_presets.cpp
  PUBLIC_HEADERS causal_lm.h dropout.h lora.h mlp.h resnet.h scan.h upernet.h vm_unet.h vmamba.h)
target_link_libraries(lockstep_models PRIVATE lockstep_json)
