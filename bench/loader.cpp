// Images a second on one core, and the time to list the folder.
// usage: bench-loader FOLDER [list-only]
#include <sys/resource.h>

#include <lockstep/data/images.h>
#include <lockstep/data/prefetch.h>
#include <lockstep/trainer/tasks/classify/datasets.h>

#include "timing.h"

int main(int argc, char** argv) {
  using namespace lockstep;
  using data::Augment;
  data::Listing listing;
  bench::result("listing_ms",
                bench::milliseconds(1, at::kCPU, [&] { listing = data::list_images(argv[1]); }));
  if (argc > 2) return 0;

  trainer::classify::ImageFiles files{argv[1], argv[1]};
  for (const std::string& path : listing.images) files.files.push_back({path, ""});
  constexpr int kBatch = 32;
  for (const auto& [name, augment] : {std::pair{"none", Augment::none},
                                      {"basic", Augment::basic},
                                      {"imagenet", Augment::imagenet}}) {
    const auto images = trainer::classify::open_images(files, nullptr, {.augment = augment});
    int64_t next = 0;
    const auto requests = [&] {
      data::Request request{.epoch = next / images->size()};
      while (request.indices.size() < kBatch) request.indices.push_back(next++ % images->size());
      return request;
    };
    data::Prefetcher prefetcher(*images, requests, at::kCPU, 1);
    bench::result(name,
                  1000 * kBatch / bench::milliseconds(4, at::kCPU, [&] { prefetcher.next(); }));
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    bench::result(fmt::format("peak_mib_after_{}", name),
                  static_cast<double>(usage.ru_maxrss) / 1024);
  }
}
