#pragma once

#include <lockstep/trainer/record.h>

namespace lockstep::trainer {

// `unit` is what a record's count counts, such as "images".

/// "step 30/400  epoch 1  loss 0.4312  850 images/s  1:10 left"
std::string describe_step(const Record& record, int64_t steps, int64_t steps_per_epoch,
                          const std::string& unit);

/// "val  step 400  loss 0.4312  accuracy 0.8430  (1000 images)"
std::string describe_validation(const Record& record, const std::string& unit);

}  // namespace lockstep::trainer
