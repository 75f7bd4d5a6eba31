#pragma once

#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include <lockstep/core/model_view.h>
#include <lockstep/export.h>

namespace lockstep {

namespace detail {
struct Contents;
struct TensorShard;
}  // namespace detail

/// The view that one object has of a checkpoint. The same calls save and load, so a type of your
/// own needs one method:
///
///     void checkpoint(lockstep::Archive& archive) {
///       archive.field("best", best);
///       archive.per_rank("replay", replay);
///     }
class LOCKSTEP_API Archive {
 public:
  explicit Archive(detail::Contents& contents) : contents_(&contents) {}

  bool loading() const;
  /// When loading: whether the checkpoint has that field.
  bool has(const std::string& name) const;

  /// State that is the same on all ranks: a number, a string, a tensor, a vector of numbers, a
  /// module, an optimizer, a scheduler, or anything with a `checkpoint` method.
  template <class T>
  void field(const std::string& name, T& value) {
    if constexpr (requires { value.checkpoint(*this); }) {
      Archive inner = within(name);
      value.checkpoint(inner);
    } else if constexpr (std::is_arithmetic_v<T>) {
      std::vector<std::conditional_t<std::is_integral_v<T>, int64_t, double>> one(1, value);
      field(name, one);
      value = static_cast<T>(one.at(0));
    } else if constexpr (requires { requires std::is_arithmetic_v<typename T::value_type>; }) {
      using Element = std::conditional_t<std::is_same_v<typename T::value_type, char>, uint8_t,
                                         typename T::value_type>;
      constexpr auto kDtype = c10::CppTypeToScalarType<Element>::value;
      const at::Tensor stored = elements(name, value.data(), std::ssize(value), kDtype);
      const auto* first = stored.data_ptr<Element>();
      if (loading()) value.assign(first, first + stored.numel());
    } else {
      transfer(name, value);
    }
  }

  /// State that each rank has for itself. A rank that the saved job did not have keeps what it has.
  template <class T>
  void per_rank(const std::string& name, T& value) {
    of_this_rank().optional_field(name, value);
  }

  /// For lockstep's own use. A checkpoint that lacks an optional field leaves its value as it is.
  template <class T>
  void optional_field(const std::string& name, T& value) {
    if (!loading() || has(name)) field(name, value);
  }
  Archive of_parameter(const at::Tensor& parameter) const;
  void shard(const std::string& name, const detail::TensorShard& shard);
  void param_groups(torch::optim::Optimizer& optimizer);

 private:
  Archive within(const std::string& name) const;
  Archive of_this_rank() const;
  at::Tensor elements(const std::string& name, void* data, int64_t count, at::ScalarType dtype);
  void name_parameter(const std::string& name, const at::Tensor& tensor);
  void buffer(const std::string& name, const at::Tensor& tensor);
  void transfer(const std::string& name, at::Tensor& tensor);
  void transfer(const std::string& name, const ModelView& model);
  void transfer(const std::string& name, torch::optim::ReduceLROnPlateauScheduler& scheduler);
  void transfer(const std::string& name, torch::optim::Optimizer& optimizer);
  void transfer(const std::string& name, torch::optim::LRScheduler& scheduler);

  detail::Contents* contents_;
  std::string prefix_;
  bool per_rank_ = false;
};

}  // namespace lockstep
