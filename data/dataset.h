#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include <lockstep/data/random.h>
#include <lockstep/export.h>

namespace lockstep::data {

/// Tensors by name, such as "image" and "mask".
using Sample = std::map<std::string, at::Tensor>;

/// Which samples to load.
struct Request {
  std::vector<int64_t> indices;
  uint64_t seed = 0;
  int64_t epoch = 0;
  /// The tensors are bound for a GPU, so it saves a copy to make them in pinned memory.
  bool pinned = false;
  /// The step's whole batch, over all ranks and micro-batches. A `Loader` sets it.
  std::vector<int64_t> step_indices = {};

  /// A sample's draws depend on the seed, the epoch and its index alone.
  Random random(int64_t index) const {
    return Random(mix_seeds({seed, static_cast<uint64_t>(epoch), static_cast<uint64_t>(index)}));
  }
};

struct LOCKSTEP_API Batch {
  std::map<std::string, at::Tensor> tensors;
  /// The samples that were loaded, and what is wrong with each of the others.
  std::vector<int64_t> indices = {};
  std::vector<std::string> unreadable = {};
  /// The names of the tensors that a `Loader` leaves on the CPU.
  std::set<std::string> on_host = {};
  /// Set by a `Loader`: no more micro-batches follow before the optimizer's step.
  bool ends_step = true;

  /// The number of samples, which may be 0.
  int64_t size() const { return std::ssize(indices); }
  /// Throws, listing the names, if there is no such tensor.
  const at::Tensor& operator[](const std::string& name) const;
};

/// Samples by index. It knows no ranks, and is called from any number of threads at once. Override
/// `get`, or else `load`.
class LOCKSTEP_API Dataset {
 public:
  virtual ~Dataset();

  virtual int64_t size() const = 0;

  /// One sample, on the CPU. Take all random numbers from `random`, so that a run can be repeated.
  /// Throw std::invalid_argument, with the path, for a sample that cannot be read.
  virtual Sample get(int64_t index, Random& random) const;

  /// By default it stacks what `get` returns. No indices must give tensors of zero rows.
  virtual Batch load(const Request& request) const;

  /// What messages call a sample: the path of its file, or by default its number.
  virtual std::string name_of(int64_t index) const;

  /// Differs for other data. By default it covers the samples' file names, and the size and first
  /// bytes of some of those files.
  virtual uint64_t fingerprint() const;

  /// Whether loading is real work, which several threads should share and which may find a damaged
  /// file. It is not for an array.
  virtual bool needs_decoding() const { return true; }
};

}  // namespace lockstep::data
