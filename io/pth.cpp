// What torch.save writes: a pickle whose tensors refer to storages that lie beside it, either in a
// zip archive or, before PyTorch 1.6, one after another.
#include <caffe2/serialize/inline_container.h>

#include <c10/util/safe_numerics.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <lockstep/io/pickle.h>
#include <lockstep/io/safetensors.h>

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

// The call that rebuilds a plain tensor, if the value is one or is a parameter around one.
const Value* tensor_in(const Value& value) {
  const bool wrapped = value.text.starts_with("torch._utils._rebuild_parameter");
  const Value& inner = value.kind == Value::Kind::call && wrapped ? value[0] : value;
  const bool tensor = inner.text == "torch._utils._rebuild_tensor_v2" ||
                      inner.text == "torch._utils._rebuild_tensor";
  return inner.kind == Value::Kind::call && tensor ? &inner : nullptr;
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

std::map<std::string_view, const Value*> entries_of(const Value& mapping) {
  std::map<std::string_view, const Value*> entries;
  for (size_t at = 0; mapping.entries != nullptr && at < mapping.entries->size(); at += 2) {
    const Value& key = *(*mapping.entries)[at];
    if (key.kind == Value::Kind::text && key.text.size() <= 1024) {
      entries[key.text] = (*mapping.entries)[at + 1];
    }
  }
  return entries;
}

TensorFile state_dict_in(const File& file, const Value& root, const FindStorage& find, bool ema) {
  const std::vector<std::string_view> places =
      ema ? std::vector<std::string_view>{"model_ema", "state_dict_ema", "ema"}
          : std::vector<std::string_view>{"model", "state_dict", "model_state_dict", "module"};
  auto entries = entries_of(root);
  const auto place = std::ranges::find_if(places, [&](auto key) { return entries.contains(key); });
  if (place != places.end()) entries = entries_of(*entries[*place]);

  TensorFile result{.path = file->path()};
  for (const auto& [name, value] : entries) {
    const Value* const call = ema && place == places.end() ? nullptr : tensor_in(*value);
    if (call != nullptr) result.tensors.emplace(name, stored_tensor(*call, find));
  }
  if (!result.tensors.empty()) return result;
  file->refuse(ema ? fmt::format("it has no EMA weights under any of: {}.", fmt::join(places, ", "))
                   : fmt::format("it has no state dict, at the top or under any of: {}. In Python, "
                                 "save model.state_dict().",
                                 fmt::join(places, ", ")));
}

TensorFile open_zip(const File& file, bool ema) {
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
    file->refuse("this is a TorchScript archive. In Python, save model.state_dict().");
  }
  const Storage pickled = find_record("data.pkl");
  if (pickled.bytes > kLongestPickle) throw Pickle::Error("its pickle is past the limit of 100 MB");
  const at::Tensor record = pickled.read();
  std::string_view bytes(static_cast<const char*>(record.data_ptr()), record.nbytes());
  const Pickle pickle(bytes);
  return state_dict_in(
      file, pickle.root(),
      [&](std::string_view key) { return find_record(fmt::format("data/{}", key)); }, ema);
}

// Five pickles: a magic number, a version, facts on the machine, the object, and the storages'
// keys. Then each storage, as a count of elements and their bytes.
TensorFile open_legacy(const File& file, bool ema) {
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
  return state_dict_in(file, pickle.root(), find, ema);
}

// DataParallel, DDP and torch.compile each put a prefix before every name.
void strip_wrappers(TensorFile& file) {
  for (const std::string_view prefix : {"module.", "_orig_mod.", "module."}) {
    const auto has_it = [&](const auto& entry) { return entry.first.starts_with(prefix); };
    if (!std::ranges::all_of(file.tensors, has_it)) continue;
    for (auto& [name, tensor] : std::exchange(file.tensors, {})) {
      file.tensors.emplace(name.substr(prefix.size()), std::move(tensor));
    }
  }
}

TensorFile open_any(const File& file, bool ema) {
  const std::string start = file->read(0, std::min<uint64_t>(file->size(), 32));
  if (start.starts_with("PK\3\4")) return open_zip(file, ema);
  if (start.starts_with('\x80') && start.find("\x8a\x0a\x6c\xfc\x9c\x46") != std::string::npos) {
    return open_legacy(file, ema);
  }
  if (start.starts_with("version https://git-lfs")) {
    file->refuse("this is a Git LFS pointer, and not the weights. Run `git lfs pull`.");
  }
  if (start.size() < 9 || start[8] != '{') {
    file->refuse("this is neither a safetensors file nor one that torch.save wrote.");
  }
  if (ema) file->refuse("a safetensors file has only one set of weights, so no EMA to choose.");
  return open_safetensors(file->path());
}

}  // namespace

TensorFile open_weights(const std::filesystem::path& path, bool ema) {
  const auto file = std::make_shared<const InputFile>(path);
  try {
    TensorFile weights = open_any(file, ema);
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
