#include "late_checks.h"

namespace lockstep::detail {
namespace {

constexpr int64_t kFingerprintLength = 64;

// Elements that are not finite are left out, since ranks that round differently may overflow in
// different places.
bool fingerprints_agree(const at::Tensor& one, const at::Tensor& other, double tolerance) {
  if (one.numel() != other.numel()) return false;
  const float* const first = one.data_ptr<float>();
  const float* const second = other.data_ptr<float>();
  double squared_gap = 0;
  double squared_size = 0;
  for (int64_t index = 0; index < one.numel(); ++index) {
    const double gap = static_cast<double>(first[index]) - second[index];
    if (!std::isfinite(gap)) continue;
    squared_gap += gap * gap;
    squared_size += static_cast<double>(first[index]) * first[index];
  }
  return squared_gap <= tolerance * tolerance * squared_size;
}

// The GPUs of one job may choose different algorithms, which round to TF32 or to 16 bits.
double rounding_in(const at::Tensor& tensor) {
  if (at::isIntegralType(tensor.scalar_type(), /*includeBool=*/true)) return 1e-5;
  return tensor.is_cpu() && tensor.itemsize() > 2 ? 1e-4 : 1e-2;
}

}  // namespace

// The elements are laid out in rows of 64, and the rows are added up with a different factor each.
// That reads the tensor once, depends on the order of its elements, and keeps a small difference
// small.
at::Tensor LateChecks::fingerprint(const at::Tensor& tensor) {
  const at::Tensor flat = as_real(dense_parts_of(tensor).back()).reshape(-1).to(at::kFloat);
  const int64_t rows = flat.numel() / kFingerprintLength;
  if (rows < 2) return flat.clone();
  const std::scoped_lock lock(mutex_);
  at::Tensor& factors = factors_[flat.device().type()];
  if (!factors.defined() || factors.numel() < rows) {
    const c10::InferenceMode for_any_later_use(false);
    factors = at::arange(2 * rows, flat.options().dtype(at::kDouble)).cos_().to(at::kFloat);
  }
  const int64_t folded = rows * kFingerprintLength;
  const at::Tensor sums =
      flat.narrow(0, 0, folded).view({rows, -1}).t().mv(factors.narrow(0, 0, rows));
  return folded == flat.numel() ? sums : at::cat({sums, flat.slice(0, folded)});
}

void LateChecks::expect_same(std::string key, const at::Tensor& tensor, Message message) {
  add(std::move(key), fingerprint(tensor),
      [message = std::move(message), tolerance = rounding_in(tensor)](
          const std::vector<at::Tensor>& by_rank) -> std::optional<std::string> {
        for (int rank = 1; rank < std::ssize(by_rank); ++rank) {
          if (!fingerprints_agree(by_rank[0], by_rank[rank], tolerance)) return message(rank);
        }
        return {};
      });
}

void LateChecks::add(std::string key, const at::Tensor& values, Judge judge) {
  Check check{std::move(key), HostCopy(values), std::move(judge)};
  const std::scoped_lock lock(mutex_);
  unsent_.push_back(std::move(check));
}

void LateChecks::send(bool waits) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(unsent_, [&](const Check& check) {
    if (!check.values.has_arrived() && !waits) return false;
    const at::Tensor& on_host = check.values.wait();
    const auto compare = [judge = check.judge,
                          dtype = on_host.scalar_type()](const std::vector<std::string>& messages) {
      std::vector<at::Tensor> by_rank;
      for (const std::string& bytes : messages) {
        const auto count = static_cast<int64_t>(bytes.size() / at::elementSize(dtype));
        by_rank.push_back(at::from_blob(const_cast<char*>(bytes.data()), {count}, dtype));
      }
      return judge(by_rank);
    };
    const auto* const bytes = static_cast<const char*>(on_host.const_data_ptr());
    communicator_.deferred_checks().add(check.key + suffix_,
                                        std::string(bytes, bytes + on_host.nbytes()), compare);
    return true;
  });
}

void LateChecks::review(Site site) { communicator_.device().is_cpu() ? settle(site) : send(); }

void LateChecks::settle(Site site) {
  send(/*waits=*/true);
  communicator_.gather({.operation = "comparing values between the ranks" + suffix_, .site = site});
}

}  // namespace lockstep::detail
