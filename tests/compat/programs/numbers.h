#pragma once

#include "checks.h"

namespace compat {

/// The numbers from 0 to 8, each with its negative as the target.
struct Numbers : torch::data::Dataset<Numbers> {
  torch::data::Example<> get(size_t index) override {
    const Tensor number = at::scalar_tensor(static_cast<int64_t>(index), at::kLong);
    return {number, -number};
  }
  std::optional<size_t> size() const override { return 9; }
};

inline auto stacked_numbers() { return Numbers().map(torch::data::transforms::Stack<>()); }

using NumberLoader = lockstep::DataLoader<decltype(stacked_numbers())>;

}  // namespace compat
