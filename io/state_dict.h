#pragma once

#include <lockstep/io/file.h>
#include <lockstep/io/pickle.h>
#include <lockstep/io/tensor_file.h>

// Finding the weights in a checkpoint, which may hold much else.
namespace lockstep::io {

/// The call that rebuilds a plain tensor, if the value is one or is a parameter around one.
const Pickle::Value* tensor_in(const Pickle::Value& value);

struct StateDict {
  std::map<std::string_view, const Pickle::Value*> tensors;
  /// As in `TensorFile`.
  std::vector<std::string> left_out;
};

/// Throws, and lists the keys that there are, if it finds none or cannot choose.
StateDict find_state_dict(const InputFile& file, const Pickle::Value& root,
                          const WeightsOptions& options);

/// Removes what DataParallel, DDP and torch.compile have added to the names.
void strip_wrappers(TensorFile& file);

}  // namespace lockstep::io
