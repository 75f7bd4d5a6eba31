#pragma once

#include <deque>

#include <lockstep/comm/communicator.h>
#include <lockstep/core/tensors/host_copy.h>

namespace lockstep::detail {

/// Compares values between the ranks without making the host wait for a GPU. A value is copied to
/// the host behind the work that computes it, and travels with the first host collective after it
/// has arrived. If a check fails, that collective throws on every rank.
class LateChecks {
 public:
  /// Takes every rank's values, flat and on the CPU, and returns an error message or nothing.
  using Judge = std::function<std::optional<std::string>(const std::vector<at::Tensor>&)>;
  /// Gives the message for the first rank that differs from rank 0.
  using Message = std::function<std::string(int rank)>;

  /// `suffix` tells its keys from those of the group's other objects of this class.
  LateChecks(Communicator& communicator, std::string suffix)
      : communicator_(communicator), suffix_(std::move(suffix)) {}

  /// Every rank must add the same key, and only once.
  void add(std::string key, const at::Tensor& values, Judge judge);
  /// Checks that the tensor is the same on all ranks, up to rounding, by a fingerprint.
  void expect_same(std::string key, const at::Tensor& tensor, Message message);

  /// Passes on the values that have arrived, or with `waits` all of them.
  void send(bool waits = false);
  /// Collective. On the CPU, where no value is late, it runs the checks that are new.
  void review(Site site);
  /// Collective. Waits for the device, and runs all checks.
  void settle(Site site);

 private:
  struct Check {
    std::string key;
    HostCopy values;
    Judge judge;
  };

  at::Tensor fingerprint(const at::Tensor& tensor);

  Communicator& communicator_;
  std::string suffix_;
  std::mutex mutex_;
  std::deque<Check> unsent_;
  /// The factors of `fingerprint`, for each kind of device.
  std::map<c10::DeviceType, at::Tensor> factors_;
};

}  // namespace lockstep::detail
