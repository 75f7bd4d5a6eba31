// Files of tensors, and a model's weights in them.
#include <lockstep/core/weights.h>
#include <lockstep/io/tensor_file.h>

#include "net.h"

namespace compat {
namespace {

void check_tensor_files(const fs::path& path) {
  const Tensor values = pattern({2, 3}).to(at::kBFloat16);
  io::save_safetensors(path, {{"values", values}});
  expect(io::open_weights(path).at("values").read().equal(values));
  io::save_safetensors(path, {{"values", values}}, io::Metadata{{"note", "kept"}});
  const io::TensorFile file = io::open_safetensors(path);
  expect(file.path == path && file.tensors.size() == 1 && file.metadata.at("note") == "kept");
  const io::StoredTensor& stored = file.at("values");
  expect(stored.dtype == at::kBFloat16 && stored.shape == values.sizes() && stored.numel() == 6);
  expect(stored.read().equal(values));
  expect(stored.read_range(2, 3).equal(values.flatten().narrow(0, 2, 3)));
  expect_throws([&] { file.at("absent"); });
  expect_throws([&] { io::open_safetensors(path.string() + ".absent"); });

  const auto count = [](int64_t first, int64_t size) { return at::arange(first, first + size); };
  const io::StoredTensor by_name{.dtype = at::kLong, .shape = {2, 2}, .read_range = count};
  const io::StoredTensor by_position{at::kLong, {2, 2}, count};
  for (const io::TensorFile& made :
       {io::TensorFile{.path = "made", .tensors = {{"x", by_name}}, .metadata = {{"a", "b"}}},
        io::TensorFile{"made", {{"x", by_position}}, {{"a", "b"}}}}) {
    expect(made.at("x").read().equal(at::arange(4).view({2, 2})));
  }
}

// PyTorch wrote this file, with "module." before each name and the negatives as the average.
void check_pth(const fs::path& path) {
  const Tensor counted = at::arange(3 * 192, at::kFloat).view({3, 192}) / 1024;
  expect(io::open_weights(path).at("layers.0.weight").read().equal(counted));
  expect(io::open_weights(path, {.ema = true}).at("layers.0.weight").read().equal(-counted));
}

void check_saved_model(const ProcessGroup& group, Sharding sharding, const fs::path& path) {
  const NamedTensors start = copy_state(*make_net());
  Net net = make_net();
  const DistributedDataParallel ddp(group, *net, {sharding});
  const auto reopen = [&] {
    group.barrier();
    return io::open_safetensors(path);
  };
  const auto done_reading = [&] { group.barrier(); };

  lockstep::save_weights(group, {{"renamed", net->first->gain}}, path);
  expect(reopen().at("renamed").read().equal(start.at("first.gain")));
  done_reading();
  lockstep::save_weights(group, NamedTensors{{"renamed", net->first->gain}}, path, {{"step", "1"}},
                         [](const std::string& /*name*/) { return at::ones({4}); });
  expect(reopen().at("renamed").read().equal(at::ones({4})));
  done_reading();
  lockstep::save_weights(group, *net, path, {{"step", "2"}});
  expect(reopen().metadata.at("step") == "2");
  done_reading();
  lockstep::save_weights(group, *net, path);
  const io::TensorFile file = reopen();

  Net same;
  const lockstep::MatchedWeights all = lockstep::match_weights(*same, file);
  nn::fill(*same, all.weights);
  expect(all.replaced.empty());
  expect_weights(group, same, start, 0);

  const Net wider(3);
  expect_throws([&] { lockstep::match_weights(*wider, file); });
  const lockstep::MatchedWeights body = lockstep::match_weights(*wider, file, "head.");
  expect(std::set(body.replaced.begin(), body.replaced.end()) ==
         std::set<std::string>{"head.bias", "head.weight"});
  for (const lockstep::MatchedWeights& copy :
       {lockstep::MatchedWeights{.weights = body.weights, .replaced = body.replaced},
        lockstep::MatchedWeights{body.weights, body.replaced}}) {
    expect(copy.weights("second.gain").equal(start.at("second.gain")));
    expect(!copy.weights("head.bias").defined());
  }
  done_reading();
}

}  // namespace

void check_files(const ProcessGroup& group, const fs::path& inputs, const fs::path& output) {
  check_tensor_files(output / c10::str("tensors-", group.rank(), ".safetensors"));
  check_pth(inputs / "linear.pth");
  for (const Sharding sharding : {Sharding::none, Sharding::optimizer, Sharding::full}) {
    check_saved_model(group, sharding, output / "net.safetensors");
  }
}

}  // namespace compat
