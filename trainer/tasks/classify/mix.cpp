#include "mix.h"

namespace lockstep::trainer::classify {

double mix_with_reverse(const at::Tensor& images, const MixOptions& options, data::Random& random) {
  if (options.mixup == 0 && options.cutmix == 0) return 1;
  const bool cuts = options.cutmix > 0 && (options.mixup == 0 || random.chance(0.5));
  const double own = random.beta(cuts ? options.cutmix : options.mixup);
  if (!cuts) {
    images.lerp_(images.flip(0), 1 - own);
    return own;
  }
  at::Tensor box = images;
  double area = 1;
  for (const int dim : {-2, -1}) {
    const auto size = static_cast<int>(images.size(dim));
    const int half = static_cast<int>(size * std::sqrt(1 - own)) / 2;
    const int centre = random.up_to(size - 1);
    box = box.slice(dim, std::max(centre - half, 0), centre + half);
    area *= static_cast<double>(box.size(dim)) / size;
  }
  box.copy_(box.flip(0));
  // The edge of the image may have clipped the box.
  return 1 - area;
}

}  // namespace lockstep::trainer::classify
