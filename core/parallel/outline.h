#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/comm/control/wire.h>
#include <lockstep/core/autograd/hooks.h>
#include <lockstep/core/leaves.h>

namespace lockstep::detail {

using Shape = std::vector<int64_t>;

/// What a rank tells the others of some tensors.
struct Outline {
  explicit Outline(const Leaves& leaves) : numbers(leaves.numbers) {
    for (const at::Tensor& tensor : leaves.tensors) {
      shapes.push_back(tensor.sizes().vec());
      kinds.push_back(fmt::format("{}{}", c10::toString(tensor.scalar_type()),
                                  has_graph(tensor) ? " with a graph" : ""));
    }
  }
  explicit Outline(std::string_view message) {
    wire::unpack(message, shapes, kinds, numbers, flags);
  }

  std::string pack() const { return wire::pack(shapes, kinds, numbers, flags); }
  std::string describe() const {
    std::vector<std::string> all;
    for (size_t index = 0; index < shapes.size(); ++index)
      all.push_back(fmt::format("{} {}", shapes[index], kinds[index]));
    return fmt::format("({})", fmt::join(all, ", "));
  }
  bool has_numbers_of(const Outline& other) const {
    return std::ranges::equal(numbers, other.numbers, [](double one, double another) {
      return !(std::abs(one - another) > 1e-4 * std::abs(one));
    });
  }

  std::vector<Shape> shapes;
  std::vector<std::string> kinds;
  std::vector<double> numbers;
  /// What else the forward has done, such as drawing random numbers.
  std::string flags;
};

}  // namespace lockstep::detail
