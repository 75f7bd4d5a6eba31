#pragma once

#include <lockstep/trainer/tasks/language/policy.h>

namespace lockstep::trainer::language {

/// Gives `options` the model's end tokens, and the model's own setting for each key of `generate`
/// that is unset, as transformers does. Refuses, by name, a way of decoding that lockstep lacks.
void take_generation_config(Context& context, const Policy& policy,
                            models::GenerationOptions& options);

}  // namespace lockstep::trainer::language
