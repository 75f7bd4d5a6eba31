#pragma once

#include <lockstep/trainer/tasks/task.h>

namespace lockstep::trainer {

/// The model that the config names, in `model.dtype`. Only a registered model has storage yet.
detail::Classifier build_classifier(const Config& config, const ClassifierShape& shape,
                                    const detail::ClassifierFactories& registered);

}  // namespace lockstep::trainer
