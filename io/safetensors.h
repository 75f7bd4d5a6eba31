#pragma once

#include <lockstep/io/output_file.h>
#include <lockstep/io/tensor_file.h>

namespace lockstep::io {

/// Writes a safetensors file one tensor at a time, so that they need never exist all at once.
class SafetensorsWriter {
 public:
  /// Only the dtypes and shapes of `tensors` count.
  SafetensorsWriter(const std::filesystem::path& path,
                    const std::map<std::string, at::Tensor>& tensors, const Metadata& metadata);

  /// Takes the values, in the order of the names.
  void append(const at::Tensor& tensor);
  /// Returns the file's checksum.
  uint64_t commit() { return file_.commit(); }

 private:
  OutputFile file_;
};

/// The number of bytes of such a tensor, or -1 if the shape is negative or absurd.
int64_t checked_bytes(const std::vector<int64_t>& shape, at::ScalarType dtype);

/// A row-major tensor that starts at `offset` in a file.
StoredTensor stored_at(std::shared_ptr<const InputFile> file, uint64_t offset, at::ScalarType dtype,
                       std::vector<int64_t> shape);

}  // namespace lockstep::io
