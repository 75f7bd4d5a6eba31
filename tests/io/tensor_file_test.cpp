#include <lockstep/io/file.h>
#include <lockstep/io/output_file.h>

#include "support/testing.h"

namespace lockstep::test {
namespace {

std::string fault_in(const std::string& bytes) {
  const auto path = scratch_folder() / "weights";
  io::write_file(path, bytes);
  return error_of([&] { io::open_weights(path); });
}

std::string with_header(const std::string& header, size_t data_bytes) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, '\0');
}

TEST(Safetensors, RoundTrips) {
  const std::map<std::string, Tensor> tensors{{"strided", torch::rand({3, 5}).t()},
                                              {"scalar", torch::tensor(7)},
                                              {"empty", torch::zeros({0, 2})},
                                              {"half", torch::rand({3}, at::kBFloat16)}};
  const auto path = scratch_folder() / "all.safetensors";
  io::save_safetensors(path, tensors, {{"note", "\"text\""}});
  const io::TensorFile file = io::open_safetensors(path);
  EXPECT_EQ(file.metadata.at("note"), "\"text\"");
  for (const auto& [name, tensor] : tensors)
    EXPECT_TRUE(file.at(name).read().equal(tensor)) << name;
}

TEST(Safetensors, SaysWhatIsWrongWithAFile) {
  EXPECT_THAT(fault_in("<html>not found</html>"), HasSubstr("neither a safetensors file"));
  EXPECT_THAT(fault_in("version https://git-lfs.github.com/spec/v1\n"), HasSubstr("git lfs pull"));
  EXPECT_THAT(fault_in(with_header(R"({"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]}})", 7)),
              HasSubstr("cut short"));
  EXPECT_THAT(
      fault_in(with_header(
          R"({"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}})", 0)),
      HasSubstr("does not fit"));
  EXPECT_THAT(
      fault_in(with_header(
          "{\"a\":{\"b\":" + std::string(10'000, '[') + std::string(10'000, ']') + "}}", 0)),
      HasSubstr("nests more than 32"));
}

TEST(Pth, ReadsAWholeTrainingCheckpoint) {
  const io::TensorFile expected =
      io::open_safetensors(reference_file("vmamba/model_v2.safetensors"));
  const io::TensorFile file = io::open_weights(reference_file("vmamba/model_v2.pth"));
  EXPECT_GT(file.tensors.size(), 100);
  for (const auto& [name, tensor] : file.tensors)
    EXPECT_TRUE(tensor.read().equal(expected.at("param." + name).read())) << name;
  EXPECT_THAT(fault_in(io::InputFile(file.path).read(0, 100'000)), HasSubstr("cut short"));
}

TEST(OutputFile, TheOldFileStaysUntilTheNewOneIsWhole) {
  const auto path = scratch_folder() / "file";
  io::write_file(path, "old");
  io::OutputFile(path).write("never committed");
  EXPECT_EQ(io::InputFile(path).read_all(100), "old");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(path.parent_path()), {}), 1);
}

}  // namespace
}  // namespace lockstep::test
