// The format: the length of a JSON header as 8 bytes, the header, then each tensor's bytes.
#include "safetensors.h"

#include <ATen/ops/empty.h>
#include <c10/util/safe_numerics.h>
#include <fmt/format.h>

#include <lockstep/io/safetensors_header.h>

namespace lockstep::io {
namespace {

constexpr uint64_t kLongestHeader = 100'000'000;
constexpr uint64_t kLongHeader = 1'000'000;
constexpr int64_t kMostEntries = 250'000;
constexpr size_t kMostDimensions = 32;

constexpr std::array<std::pair<std::string_view, at::ScalarType>, 14> kDtypes{
    {{"F64", at::kDouble},
     {"F32", at::kFloat},
     {"F16", at::kHalf},
     {"BF16", at::kBFloat16},
     {"I64", at::kLong},
     {"I32", at::kInt},
     {"I16", at::kShort},
     {"I8", at::kChar},
     {"U64", at::kUInt64},
     {"U32", at::kUInt32},
     {"U16", at::kUInt16},
     {"U8", at::kByte},
     {"BOOL", at::kBool},
     {"C64", at::kComplexFloat}}};

StoredTensor parse_entry(const std::shared_ptr<const InputFile>& file, uint64_t data_start,
                         const std::string& name, const Json& entry) {
  const auto dtype = entry.at("dtype").get<std::string>();
  const auto* known = std::ranges::find(kDtypes, dtype, [](auto& pair) { return pair.first; });
  if (known == kDtypes.end()) {
    file->refuse(fmt::format("\"{}\" has the dtype {}. Convert it to F32 or BF16.", name, dtype));
  }
  const auto integers = [&](const char* key) {
    const Json& list = entry.at(key);
    if (!std::all_of(list.begin(), list.end(), std::mem_fn(&Json::is_number_integer))) {
      file->refuse(fmt::format("the {} of \"{}\" is damaged.", key, name));
    }
    return list.get<std::vector<int64_t>>();
  };
  auto shape = integers("shape");
  const auto range = integers("data_offsets");
  const int64_t bytes = checked_bytes(shape, known->second);
  if (bytes < 0 || range.size() != 2 || range[0] < 0 || range[1] < range[0] ||
      range[1] - range[0] != bytes) {
    file->refuse(
        fmt::format("the shape of \"{}\" does not fit its data. The file is damaged.", name));
  }
  if (std::cmp_greater(range[1], file->size() - data_start)) {
    file->refuse(fmt::format("the file is cut short, in \"{}\". Copy or download it again.", name));
  }
  return stored_at(file, data_start + range[0], known->second, std::move(shape));
}

}  // namespace

int64_t checked_bytes(const std::vector<int64_t>& shape, at::ScalarType dtype) {
  if (shape.size() > kMostDimensions) return -1;
  // Without its zeros a shape has to be sane as well, since strides are made from it.
  auto bytes = static_cast<int64_t>(at::elementSize(dtype));
  for (const int64_t size : shape) {
    if (size < 0 || c10::mul_overflows(bytes, std::max<int64_t>(size, 1), &bytes)) return -1;
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

StoredTensor stored_at(std::shared_ptr<const InputFile> file, uint64_t offset, at::ScalarType dtype,
                       std::vector<int64_t> shape) {
  return {dtype, std::move(shape),
          [file = std::move(file), offset, dtype](int64_t first, int64_t count) {
            at::Tensor values = at::empty({count}, dtype);
            file->read(offset + (first * values.itemsize()), values.nbytes(), values.data_ptr());
            return values;
          }};
}

const StoredTensor& TensorFile::at(const std::string& name) const {
  const auto found = tensors.find(name);
  if (found != tensors.end()) return found->second;
  throw std::invalid_argument(fmt::format("{}: there is no tensor \"{}\".", path.string(), name));
}

TensorFile open_safetensors(const std::filesystem::path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  uint64_t length = 0;
  if (file->size() > sizeof length) file->read(0, sizeof length, &length);
  if (length == 0 || length > kLongestHeader || file->read(sizeof length, 1) != "{") {
    file->refuse("this is not a safetensors file. Write one with safetensors.torch.save_file.");
  }
  const std::string text = file->read(sizeof length, length);
  TensorFile result{.path = path};
  try {
    const auto entry_of = [&](const std::string& name, const Json& entry) {
      return parse_entry(file, sizeof length + length, name, entry);
    };
    // Nothing is kept until all is known to be sound, so a bad header costs little memory.
    if (length > kLongHeader) {
      int64_t entries = 0;
      const auto count = [&](const auto&...) {
        if (++entries > kMostEntries)
          file->refuse("its header has over 250,000 entries. It is damaged, or should be split.");
      };
      visit_safetensors_header(
          text, {[&](const std::string& name, const Json& entry) { count(entry_of(name, entry)); },
                 count});
    }
    visit_safetensors_header(text, {[&](const std::string& name, const Json& entry) {
                                      result.tensors[name] = entry_of(name, entry);
                                    },
                                    [&](const std::string& key, std::string value) {
                                      result.metadata[key] = std::move(value);
                                    }});
  } catch (const Json::exception& error) {
    file->refuse(fmt::format("its header is damaged ({}).", describe(error)));
  }
  return result;
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path,
                                     const std::map<std::string, at::Tensor>& tensors,
                                     const Metadata& metadata)
    : file_(path) {
  Json header = Json::object();
  if (!metadata.empty()) header["__metadata__"] = metadata;
  uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto* known =
        std::ranges::find(kDtypes, tensor.scalar_type(), [](auto& pair) { return pair.second; });
    if (known == kDtypes.end()) {
      throw std::invalid_argument(fmt::format("safetensors cannot hold \"{}\", which is {}.", name,
                                              c10::toString(tensor.scalar_type())));
    }
    header[name] = {{"dtype", known->first},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string text = to_text(header);
  text.append(7 - ((text.size() + 7) % 8), ' ');
  const uint64_t length = text.size();
  file_.write({reinterpret_cast<const char*>(&length), sizeof length});
  file_.write(text);
}

void SafetensorsWriter::append(const at::Tensor& tensor) {
  const at::Tensor values = tensor.detach().cpu().contiguous();
  file_.write({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
}

void save_safetensors(const std::filesystem::path& path,
                      const std::map<std::string, at::Tensor>& tensors, const Metadata& metadata) {
  SafetensorsWriter writer(path, tensors, metadata);
  for (const auto& [name, tensor] : tensors) writer.append(tensor);
  writer.commit();
}

}  // namespace lockstep::io
