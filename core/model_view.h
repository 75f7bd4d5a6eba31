#pragma once

#include <lockstep/export.h>
#include <lockstep/nn/block.h>
#include <lockstep/nn/layers.h>
#include <lockstep/nn/script_module.h>

namespace lockstep {
namespace detail {

using nn::detail::NamedTensors;

/// One module of a model, without the modules in it. Each frontend has an adapter that derives from
/// this class.
class LOCKSTEP_API Layer {
 public:
  using Children = std::vector<std::pair<std::string, std::shared_ptr<Layer>>>;

  virtual ~Layer() = default;

  virtual std::string type() const = 0;
  virtual Children children() const = 0;
  virtual NamedTensors parameters() const = 0;
  virtual NamedTensors buffers() const = 0;
  virtual bool is_training() const = 0;
  /// This also sets the modules in it.
  virtual void train(bool on) = 0;

  /// Returns an owner of the module, so that the adapter stays valid if the user replaces the
  /// module.
  virtual std::shared_ptr<void> keep_alive() const = 0;
  /// Catches up with a forward that has assigned other tensors to the buffers. Do not call it
  /// between forward and backward.
  virtual void refresh_buffers() const {}
  /// The layer as a block, or as an `nn::Linear`. Each is null if it is not one.
  virtual nn::Block* block() const { return nullptr; }
  virtual nn::LinearImpl* linear() const { return nullptr; }
  /// If this is the outermost module of a traced script: a layer in it whose mode is fixed.
  virtual std::optional<nn::detail::TracedLayer> traced_layer() const { return {}; }

  /// Whether it is an embedding with the option `scale_grad_by_freq`.
  virtual bool scales_grad_by_freq() const { return false; }

  virtual bool is_batch_norm() const { return false; }
  /// Stock BatchNorm refuses to train on one value a channel, which may be all that this rank's
  /// share has. This gets the layer past that check. If it does so by switching to eval mode during
  /// a call, it returns a function that switches back, and says whether it had to.
  virtual std::function<bool()> allow_any_share() { return {}; }

  /// Its own parameter or buffer of that name, or an undefined tensor.
  at::Tensor find(std::string_view name) const;
  /// The tensor by which a call of `batch_norm` is known to be this layer's, if it has one.
  at::Tensor norm_key() const {
    return find(find("running_mean").defined() ? "running_mean" : "weight");
  }
};

}  // namespace detail

/// What lockstep sees of a model. A C++ module and a TorchScript module both convert to it, so a
/// function that takes a `ModelView` takes either. The model must outlive the view.
class LOCKSTEP_API ModelView {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  ModelView(const torch::nn::Module& model);
  ModelView(const torch::jit::Module& model);
  // NOLINTEND(google-explicit-constructor)

  /// For lockstep's own use.
  explicit ModelView(std::shared_ptr<detail::Layer> root) : root_(std::move(root)) {}
  struct Entry {
    /// The dotted name of a tensor or a module in this layer.
    std::string name_of(const std::string& member) const {
      return name.empty() ? member : name + "." + member;
    }

    std::string name;
    std::shared_ptr<detail::Layer> layer;
  };
  detail::Layer& root() const { return *root_; }
  /// The root, and then every module in it, as the model is now.
  std::vector<Entry> layers() const;
  /// The layers that are blocks, and are not inside another block.
  std::vector<Entry> blocks() const;
  /// In these three, a tied tensor is listed under each of its names.
  detail::NamedTensors parameters() const;
  detail::NamedTensors buffers() const;
  /// The parameters, and then the buffers, which it refreshes.
  detail::NamedTensors state_dict() const;

 private:
  std::shared_ptr<detail::Layer> root_;
};

}  // namespace lockstep
