// What torch.save writes: a pickle whose tensors refer to storages that lie beside it, either in a
// zip archive or, before PyTorch 1.6, one after another.
#include <caffe2/serialize/inline_container.h>

#include <c10/util/safe_numerics.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/io/pickle.h>
#include <lockstep/io/safetensors.h>
#include <lockstep/io/state_dict.h>

namespace lockstep::io {
namespace {

using Value = Pickle::Value;
using File = std::shared_ptr<const InputFile>;

constexpr uint64_t kLongestPickle = 100'000'000;

struct Storage {
  uint64_t bytes;
  std::function<at::Tensor()> read;
};
using FindStorage = std::function<Storage(std::string_view key)>;

at::ScalarType dtype_of(const Value& type) {
  static const std::map<std::string_view, at::ScalarType> dtypes{
      {"FloatStorage", at::kFloat}, {"DoubleStorage", at::kDouble},
      {"HalfStorage", at::kHalf},   {"BFloat16Storage", at::kBFloat16},
      {"LongStorage", at::kLong},   {"IntStorage", at::kInt},
      {"ShortStorage", at::kShort}, {"CharStorage", at::kChar},
      {"ByteStorage", at::kByte},   {"BoolStorage", at::kBool}};
  const auto found = dtypes.find(type.text.substr(type.text.rfind('.') + 1));
  if (found == dtypes.end()) throw Pickle::Error(fmt::format("a tensor is a {:.64}", type.text));
  return found->second;
}

// The arguments are (("storage", type, key, device, elements), offset, shape, strides, …).
StoredTensor stored_tensor(const Value& call, const FindStorage& find_storage) {
  const at::ScalarType dtype = dtype_of(call[0][1]);
  const Storage storage = find_storage(call[0][2].text);
  const int64_t offset = call[1].as_integer();
  const std::vector<int64_t> shape = call[2].as_integers();
  const std::vector<int64_t> strides = call[3].as_integers();
  const int64_t bytes = checked_bytes(shape, dtype);
  const auto elements = static_cast<int64_t>(storage.bytes / at::elementSize(dtype));
  bool sound = bytes >= 0 && offset >= 0 && offset <= elements && shape.size() == strides.size();
  int64_t last = offset;
  for (size_t dim = 0; sound && dim < shape.size(); ++dim) {
    int64_t reach = 0;
    sound = strides[dim] >= 0 &&
            !c10::mul_overflows(std::max<int64_t>(shape[dim] - 1, 0), strides[dim], &reach) &&
            !c10::add_overflows(last, reach, &last);
  }
  if (!sound || (bytes > 0 && last >= elements))
    throw Pickle::Error("a tensor lies outside its data");
  return {dtype, shape, [=](int64_t first, int64_t count) {
            if (count == 0) return at::empty({0}, dtype);
            const auto usable = static_cast<int64_t>(elements * at::elementSize(dtype));
            const at::Tensor values = storage.read().narrow(0, 0, usable).view(dtype);
            return values.as_strided(shape, strides, offset).reshape(-1).narrow(0, first, count);
          }};
}

TensorFile state_dict_in(const File& file, const Value& root, const FindStorage& find,
                         const WeightsOptions& options) {
  StateDict found = find_state_dict(*file, root, options);
  TensorFile result{.path = file->path(), .left_out = std::move(found.left_out)};
  for (const auto& [name, call] : found.tensors) {
    result.tensors.emplace(name, stored_tensor(*call, find));
  }
  return result;
}

TensorFile open_zip(const File& file, const WeightsOptions& options) {
  const auto zip = std::make_shared<caffe2::serialize::PyTorchStreamReader>(file->path().string());
  const auto find_record = [=](const std::string& name) {
    if (!zip->hasRecord(name)) throw Pickle::Error(fmt::format("its {:.64} is missing", name));
    // torch.save does not compress, and an archive that somebody repacked gains little.
    const uint64_t bytes = zip->getRecordSize(name);
    if (bytes / 100 > file->size()) throw Pickle::Error("it unpacks to over 100 times its size");
    return Storage{bytes, [=] {
                     at::Tensor record = at::empty({static_cast<int64_t>(bytes)}, at::kByte);
                     try {
                       zip->getRecord(name, record.data_ptr(), bytes);
                     } catch (const c10::Error&) {
                       file->refuse("the archive is damaged. Copy or download it again.");
                     }
                     return record;
                   }};
  };
  if (zip->hasRecord("constants.pkl")) {
    file->refuse(
        "this is a TorchScript archive. In Python, save model.state_dict(), or train it with "
        "model.name: torchscript.");
  }
  const Storage pickled = find_record("data.pkl");
  if (pickled.bytes > kLongestPickle) throw Pickle::Error("its pickle is past the limit of 100 MB");
  const at::Tensor record = pickled.read();
  std::string_view bytes(static_cast<const char*>(record.data_ptr()), record.nbytes());
  const Pickle pickle(bytes);
  return state_dict_in(
      file, pickle.root(),
      [&](std::string_view key) { return find_record(fmt::format("data/{}", key)); }, options);
}

// Five pickles: a magic number, a version, facts on the machine, the object, and the storages'
// keys. Then each storage, as a count of elements and their bytes.
TensorFile open_legacy(const File& file, const WeightsOptions& options) {
  const std::string front = file->read(0, std::min(file->size(), kLongestPickle));
  std::string_view bytes = front;
  for (int skipped = 0; skipped < 3; ++skipped) const Pickle preamble(bytes);
  const Pickle pickle(bytes);
  const Pickle keys(bytes);

  // The keys are written sorted.
  std::map<std::string_view, at::ScalarType> dtypes;
  for (const Value* id : pickle.references()) {
    if ((*id)[0].text == "storage") dtypes[(*id)[2].text] = dtype_of((*id)[1]);
  }
  std::map<std::string_view, Storage> storages;
  uint64_t offset = front.size() - bytes.size();
  for (const auto& [key, dtype] : dtypes) {
    int64_t elements = 0;
    file->read(offset, sizeof elements, &elements);
    const int64_t size = checked_bytes({elements}, dtype);
    if (size < 0 || std::cmp_greater(size, file->size() - offset - 8))
      throw Pickle::Error("it ends early");
    const StoredTensor stored = stored_at(file, offset + 8, at::kByte, {size});
    storages.emplace(key, Storage{static_cast<uint64_t>(size), [stored] { return stored.read(); }});
    offset += 8 + size;
  }
  const auto find = [&](std::string_view key) {
    if (!storages.contains(key)) throw Pickle::Error("a tensor has no data");
    return storages.at(key);
  };
  return state_dict_in(file, pickle.root(), find, options);
}

TensorFile open_any(const File& file, const WeightsOptions& options) {
  const std::string start = file->read(0, std::min<uint64_t>(file->size(), 32));
  if (start.starts_with("PK\3\4")) return open_zip(file, options);
  if (start.starts_with('\x80') && start.find("\x8a\x0a\x6c\xfc\x9c\x46") != std::string::npos) {
    return open_legacy(file, options);
  }
  if (start.starts_with("version https://git-lfs")) {
    file->refuse("this is a Git LFS pointer, and not the weights. Run `git lfs pull`.");
  }
  if (start.size() < 9 || start[8] != '{') {
    file->refuse("this is neither a safetensors file nor one that torch.save wrote.");
  }
  if (options.ema || !options.key.empty()) {
    file->refuse(
        "a safetensors file has only one set of weights, so no EMA or key to choose. A prefix can "
        "choose a part of it.");
  }
  return open_safetensors(file->path());
}

}  // namespace

TensorFile open_weights(const std::filesystem::path& path, const WeightsOptions& options) {
  const auto file = std::make_shared<const InputFile>(path);
  try {
    TensorFile weights = open_any(file, options);
    // The prefix may be given with or without what the wrappers have added.
    const auto has_prefix = [&](const auto& entry) {
      return entry.first.starts_with(options.prefix);
    };
    if (std::ranges::none_of(weights.tensors, has_prefix)) strip_wrappers(weights);
    if (!options.prefix.empty()) weights = weights.under(options.prefix);
    strip_wrappers(weights);
    return weights;
  } catch (const Pickle::Error& error) {
    file->refuse(fmt::format("it cannot be read as PyTorch weights: {}.", error.what()));
  } catch (const c10::Error&) {
    file->refuse(
        "the archive is cut short, or torch.save did not write it. Copy or download it again.");
  }
}

}  // namespace lockstep::io
