#include <gmock/gmock.h>

#include <lockstep/launcher/binding.h>

namespace lockstep::launcher {
namespace {

TEST(Binding, IsChosenOnlyByWhatSpeaksOfCores) {
  const auto with = [](const std::string& argument, const Environment& environment = {}) {
    return chooses_binding({"mpirun", "-np", "8", argument, "trainer"}, environment);
  };
  for (const char* argument :
       {"--bind-to", "-bind-to", "--cpu-set", "ppr:4:node:PE=1", "--rankfile",
        "hwloc_base_binding_policy", "/usr/bin/taskset", "numactl"}) {
    EXPECT_TRUE(with(argument)) << argument;
  }
  for (const char* argument : {"--map-by", "ppr:4:node", "model.dtype=bf16", "--oversubscribe"}) {
    EXPECT_FALSE(with(argument)) << argument;
  }
  EXPECT_TRUE(with("-v", {{"PRTE_MCA_hwloc_default_binding_policy", "core"}}));
  EXPECT_FALSE(with("-v", {{"PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"}}));
}

TEST(Binding, KeepsToTheGpusNumaNodeButNeverLeavesTheGrant) {
  const std::vector granted{2, 3, 16, 17, 40, 63};
  EXPECT_EQ(prefer_cpus(granted, "16-31,40,48-63"), (std::vector{16, 17, 40, 63}));
  EXPECT_EQ(prefer_cpus(granted, "4-15"), granted);
  EXPECT_EQ(prefer_cpus(granted, ""), granted);
}

}  // namespace
}  // namespace lockstep::launcher
