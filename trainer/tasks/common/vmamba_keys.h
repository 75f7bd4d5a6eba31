#pragma once

#include <lockstep/models/vmamba.h>
#include <lockstep/trainer/config.h>

namespace lockstep::trainer {

/// The config keys that replace the values of a VMamba preset.
class VMambaKeys {
 public:
  void declare(Keys& keys) {
    for (const Key& key : {keys.add("model.width", &width_).at_least(2).at_most(4096),
                           keys.add("model.depths", &depths_).at_least(1).at_most(1000),
                           keys.add("model.d_state", &d_state_).at_least(1).at_most(256),
                           keys.add("model.ssm_ratio", &ssm_ratio_).above(0).at_most(64),
                           keys.add("model.mlp_ratio", &mlp_ratio_).at_least(0).at_most(64)}) {
      key.fixed().saved_with_weights();
    }
    keys.add("model.drop_path", &drop_path_).at_least(0).below(1);
  }

  models::VMambaOptions applied_to(models::VMambaOptions options) const {
    options.width = width_.value_or(options.width);
    options.depths = depths_.value_or(options.depths);
    options.d_state = d_state_.value_or(options.d_state);
    options.ssm_ratio = ssm_ratio_.value_or(options.ssm_ratio);
    options.mlp_ratio = mlp_ratio_.value_or(options.mlp_ratio);
    options.drop_path = drop_path_.value_or(options.drop_path);
    return options;
  }

 private:
  std::optional<int64_t> width_;
  std::optional<std::vector<int64_t>> depths_;
  std::optional<int64_t> d_state_;
  std::optional<double> ssm_ratio_;
  std::optional<double> mlp_ratio_;
  std::optional<double> drop_path_;
};

}  // namespace lockstep::trainer
