// Any bytes must give a result or an error that blames the input. $PARSER says who reads them.
#include <sys/mman.h>
#include <unistd.h>

#include <lockstep/data/dataset.h>
#include <lockstep/data/images/decode.h>
#include <lockstep/io/tensor_file.h>
#include <lockstep/trainer/config/config.h>

namespace {

using namespace lockstep;

std::string as_file(std::string_view bytes) {
  static const int fd = memfd_create("fuzz", 0);
  if (ftruncate(fd, 0) != 0 || pwrite(fd, bytes.data(), bytes.size(), 0) < 0) std::abort();
  return "/proc/self/fd/" + std::to_string(fd);
}

void parse(std::string_view parser, std::string_view bytes) {
  if (parser == "weights") {
    for (const auto& [name, tensor] : io::open_weights(as_file(bytes)).tensors) {
      if (tensor.numel() < 1'000'000) tensor.read();
    }
  } else if (parser == "image") {
    const auto [image, box] = data::decode(bytes, [](int width, int height) {
      return data::Box{width / 3, height / 3, (width + 1) / 2, (height + 1) / 2};
    });
    data::resize(image, box, 8, 8, {0, 0, 8, 8});
  } else if (parser == "config") {
    trainer::load_config(as_file(bytes), {}, {});
  } else {
    data::open_sft(as_file(bytes), {100, 100})->load({{0}});
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  try {
    const char* const parser = std::getenv("PARSER");
    parse(parser != nullptr ? parser : "weights", {bytes, size});
    return 0;
  } catch (const std::invalid_argument&) {
    return 0;
  } catch (const data::BadImage&) {
    return 0;
  }
}
