// Any bytes must give a result or an error that blames the input. $PARSER says who reads them.
#include <sys/mman.h>
#include <unistd.h>

#include <lockstep/data/csv.h>
#include <lockstep/data/images/transforms.h>
#include <lockstep/io/tensor_file.h>
#include <lockstep/trainer/config/job_config.h>
#include <lockstep/trainer/config/settings.h>
#include <lockstep/trainer/tasks/language/rows.h>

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
    std::array<float, 8 * 8 * 3> pixels{};
    data::Random random(0);
    data::transform_image(bytes, {.height = 8, .width = 8, .augment = data::Augment::basic}, random,
                          pixels.data());
  } else if (parser == "config") {
    trainer::JobConfig config;
    trainer::Settings settings;
    settings.declare(config.keys());
    config.read(as_file(bytes), {});
    config.resolve_all();
  } else if (parser == "table") {
    data::read_csv(as_file(bytes));
  } else {
    using trainer::language::RowKind;
    const auto kind =
        std::array{RowKind::targets, RowKind::pair, RowKind::prompt}[bytes.size() % 3];
    const std::string path = as_file(bytes);
    trainer::language::holds_ids(path);
    trainer::language::RowFile(path, {kind, 100, /*image_token=*/7, path}).scan([](auto&&...) {});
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
