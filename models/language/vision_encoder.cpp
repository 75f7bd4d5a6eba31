#include "vision_encoder.h"

#include <fmt/format.h>

#include <lockstep/models/language/attention.h>
#include <lockstep/ops/products.h>

namespace lockstep::models {
namespace detail {
namespace {

constexpr double kVisionEps = 1e-6;
constexpr double kVisionTheta = 10000;

class VisionBlock final : public TransformerBlock {
 public:
  explicit VisionBlock(const VisionOptions& o) : heads_(o.heads) {
    before_attention_ = register_module("norm1", std::make_shared<RmsNorm>(o.hidden, kVisionEps));
    before_mlp_ = register_module("norm2", std::make_shared<RmsNorm>(o.hidden, kVisionEps));
    const auto attention = folder(*this, "attn");
    qkv_ = attention->register_module("qkv", linear(o.hidden, 3 * o.hidden, true));
    output_ = attention->register_module("proj", linear(o.hidden, o.hidden, true));
    add_mlp(o.hidden, o.intermediate, true);
  }

 private:
  std::array<at::Tensor, 3> project(const at::Tensor& x) override {
    const auto parts = qkv_(x).unflatten(1, {3, heads_, x.size(1) / heads_}).unbind(1);
    return {parts[0], parts[1], parts[2]};
  }

  int64_t heads_;
  nn::Linear qkv_ = nullptr;
};

// An image's patches come cell by cell, and row by row within a cell. The blocks take the cells
// window by window, so that each window and each image is one sequence.
struct PatchLayout {
  void add_image(int64_t rows, int64_t columns, const VisionOptions& o) {
    const int64_t span = o.window / o.patch / o.merge;
    const int64_t first_cell = std::ssize(cells);
    for (int64_t top = 0; top < rows; top += span) {
      for (int64_t left = 0; left < columns; left += span) {
        const int64_t height = std::min(span, rows - top);
        const int64_t width = std::min(span, columns - left);
        windows.push_back(height * width * o.merge * o.merge);
        for (int64_t cell = 0; cell < height * width; ++cell) {
          const int64_t row = top + (cell / width);
          const int64_t column = left + (cell % width);
          cells.push_back(first_cell + (row * columns) + column);
          for (int64_t inner = 0; inner < o.merge * o.merge; ++inner) {
            positions.push_back((row * o.merge) + (inner / o.merge));
            positions.push_back((column * o.merge) + (inner % o.merge));
          }
        }
      }
    }
    images.push_back(rows * columns * o.merge * o.merge);
  }

  /// In the blocks' order: the number of each cell, and each patch's row and column.
  std::vector<int64_t> cells;
  std::vector<int64_t> positions;
  /// The number of patches in each.
  std::vector<int64_t> windows;
  std::vector<int64_t> images;
};

}  // namespace

// A Conv3d whose stride is its size, which makes it one matrix product.
class VisionEncoder::PatchEmbedding : public nn::Module, public nn::Block {
 public:
  explicit PatchEmbedding(const VisionOptions& o)
      : weight_(declare("weight", {o.hidden, 3, o.frames, o.patch, o.patch}, nn::normal(0.02))) {}

  at::Tensor forward(const at::Tensor& patches) {
    return run({patches}, [this](const Tensors& in) {
      const at::ScalarType dtype = weight_.scalar_type();
      return nn::detail::linear(in[0].to(dtype), weight_.flatten(1), {}).to(dtype);
    });
  }

 private:
  at::Tensor weight_;
};

VisionEncoder::VisionEncoder(VisionOptions options, int64_t output) : options_(std::move(options)) {
  const VisionOptions& o = options_;
  if (std::min({o.hidden, o.intermediate, o.layers, o.heads, o.patch, o.merge, o.frames}) < 1 ||
      o.hidden % (4 * o.heads) != 0 || o.window < o.patch * o.merge) {
    throw std::invalid_argument(
        "a vision encoder needs positive sizes, heads whose size is a multiple of 4, and a window "
        "of at least one cell.");
  }
  embedding_ =
      folder(*this, "patch_embed")->register_module("proj", std::make_shared<PatchEmbedding>(o));
  const auto blocks = folder(*this, "blocks");
  for (int64_t index = 0; index < o.layers; ++index)
    blocks_.push_back(
        blocks->register_module(std::to_string(index), std::make_shared<VisionBlock>(o)));

  const int64_t in_cell = o.merge * o.merge * o.hidden;
  merger_ = register_module("merger", std::make_shared<Chain>());
  const auto norm =
      merger_->register_module("ln_q", std::make_shared<RmsNorm>(o.hidden, kVisionEps));
  const auto mlp = folder(*merger_, "mlp");
  merger_->add([norm, in_cell, first = mlp->register_module("0", linear(in_cell, in_cell, true)),
                second =
                    mlp->register_module("2", linear(in_cell, output, true))](const at::Tensor& x) {
    return second->forward(
        at::gelu(first->forward(norm->add_norm(x).normed.view({x.numel() / in_cell, in_cell}))));
  });
}

// A patch is channel, frame, y and x. A still image is the same in all frames.
at::Tensor VisionEncoder::patches_of(const std::vector<at::Tensor>& images,
                                     c10::Device device) const {
  const VisionOptions& o = options_;
  std::vector<at::Tensor> all{
      at::empty({0, 3, o.patch * o.patch}, at::dtype(at::kByte).device(device))};
  for (const at::Tensor& image : images) {
    all.push_back(upload(image, device)
                      .unflatten(2, {-1, o.merge, o.patch})
                      .unflatten(1, {-1, o.merge, o.patch})
                      .permute({1, 4, 2, 5, 0, 3, 6})
                      .reshape({-1, 3, o.patch * o.patch}));
  }
  const auto by_channel = [&](const std::array<double, 3>& values) {
    return upload(at::tensor(at::ArrayRef(values), at::kFloat).view({3, 1}) * 255, device);
  };
  const at::Tensor normalised = (at::cat(all) - by_channel(o.mean)) / by_channel(o.std);
  return normalised.unsqueeze(2).expand({-1, -1, o.frames, -1}).flatten(1);
}

at::Tensor VisionEncoder::forward(const std::vector<at::Tensor>& images, c10::Device device) {
  const int64_t cell = options_.patch * options_.merge;
  PatchLayout layout;
  for (const at::Tensor& image : images)
    layout.add_image(image.size(1) / cell, image.size(2) / cell, options_);
  const at::Tensor positions = upload(at::tensor(layout.positions, at::kLong), device);
  const at::Tensor angles =
      positions.unsqueeze(1) *
      rotary_speeds(kVisionTheta, options_.hidden / options_.heads / 2, device);
  const Rotation rotate(angles.view({angles.size(0) / 2, 2 * angles.size(1)}), at::kFloat);
  const RaggedAttention in_windows(layout.windows, false, device);
  const RaggedAttention in_images(layout.images, false, device);

  const at::Tensor cells = at::tensor(layout.cells, at::kLong);
  const at::Tensor patches =
      patches_of(images, device).unflatten(0, {cells.size(0), options_.merge * options_.merge});
  at::Tensor x = embedding_->forward(patches.index_select(0, upload(cells, device)).flatten(0, 1));
  for (int64_t index = 0; index < options_.layers; ++index) {
    const bool sees_all = std::ranges::count(options_.full_attention, index) > 0;
    x = blocks_[index]->forward(
        x, rotate,
        [attention = sees_all ? in_images : in_windows](
            const auto& q, const auto& k, const auto& v) { return attention(q, k, v); });
  }
  return merger_->forward(x).index_select(0, upload(cells.argsort(), device));
}

}  // namespace detail

std::pair<int64_t, int64_t> image_cells(int64_t height, int64_t width,
                                        const VisionOptions& options) {
  constexpr int64_t kLongestAspect = 200;
  if (std::min(height, width) < 1 ||
      std::max(height, width) > kLongestAspect * std::min(height, width)) {
    throw std::invalid_argument(fmt::format(
        "the image is {} by {} pixels, and one side may be at most 200 times the other. Crop it.",
        width, height));
  }
  const auto cell = static_cast<double>(options.patch * options.merge);
  const std::array sides{static_cast<double>(height), static_cast<double>(width)};
  const double area = sides[0] * sides[1];
  // Halves go to the even neighbour, as in Python.
  const double rounded =
      std::nearbyint(sides[0] / cell) * std::nearbyint(sides[1] / cell) * cell * cell;
  const auto most = static_cast<double>(options.max_pixels);
  const auto least = static_cast<double>(options.min_pixels);
  const auto cells = [&](double side) {
    double count = std::nearbyint(side / cell);
    if (rounded < least) count = std::ceil(side * std::sqrt(least / area) / cell);
    if (rounded > most) count = std::floor(side / std::sqrt(area / most) / cell);
    return std::max<int64_t>(std::llround(count), 1);
  };
  return {cells(sides[0]), cells(sides[1])};
}

// On bytes, as transformers does it, so that both round alike.
at::Tensor resize_image(const at::Tensor& image, const VisionOptions& options) {
  if (image.dim() != 3 || image.size(0) != 3)
    throw std::invalid_argument("resize_image takes an image as [3, height, width].");
  const auto [rows, columns] = image_cells(image.size(1), image.size(2), options);
  const int64_t cell = options.patch * options.merge;
  const at::Tensor bytes =
      (image.is_floating_point() ? image.mul(255).round_().clamp_(0, 255) : image)
          .to(at::kCPU, at::kByte);
  return at::_upsample_bicubic2d_aa(bytes.unsqueeze(0), {rows * cell, columns * cell}, false)
      .squeeze(0);
}

}  // namespace lockstep::models
