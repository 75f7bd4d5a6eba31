#include <unistd.h>

#include <gmock/gmock.h>

#include <lockstep/launcher/launch.h>

namespace lockstep::launcher {
namespace {

using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

auto who(const Environment& environment) {
  const Launch launch = detect_launch(environment);
  return std::tuple(launch.launcher, launch.rank, launch.size, launch.local_rank,
                    launch.local_size);
}

Environment operator+(Environment first, Environment second) {
  first.merge(second);
  return first;
}

Environment open_mpi() {
  return {{"OMPI_COMM_WORLD_RANK", "3"},
          {"OMPI_COMM_WORLD_SIZE", "4"},
          {"OMPI_COMM_WORLD_LOCAL_RANK", "1"},
          {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"}};
}

Environment srun() {
  return {{"SLURM_PROCID", "9"},
          {"SLURM_STEP_NUM_TASKS", "11"},
          {"SLURM_LOCALID", "1"},
          {"SLURM_NODEID", "2"},
          {"SLURM_STEP_TASKS_PER_NODE", "4(x2),3"},
          {"SLURM_STEP_NODELIST", "gpu[03-04,9],login1"},
          {"SLURM_JOB_ID", "77"}};
}

TEST(Launch, WithoutALauncherThereIsOneRank) {
  EXPECT_THAT(who({}), FieldsAre(Launcher::none, 0, 1, 0, 1));
}

TEST(Launch, ReadsEachLauncher) {
  EXPECT_THAT(who(open_mpi()), FieldsAre(Launcher::open_mpi, 3, 4, 1, 2));
  EXPECT_THAT(who({{"PMI_RANK", "2"},
                   {"PMI_SIZE", "4"},
                   {"MPI_LOCALRANKID", "0"},
                   {"MPI_LOCALNRANKS", "2"}}),
              FieldsAre(Launcher::mpich, 2, 4, 0, 2));
  EXPECT_THAT(who(srun()), FieldsAre(Launcher::srun, 9, 11, 1, 3));
  EXPECT_THAT(who({{"RANK", "1"}, {"WORLD_SIZE", "2"}}),
              FieldsAre(Launcher::variables, 1, 2, 1, 2));
}

TEST(Launch, SrunMeetsOnItsFirstNodeAtAPortOfItsOwn) {
  EXPECT_EQ(detect_launch(srun()).store_host, "gpu03");
  EXPECT_NE(detect_launch(srun()).store_port,
            detect_launch(srun() + Environment{{"SLURM_STEP_ID", "1"}}).store_port);
}

TEST(Launch, TheLauncherInUseWinsOverStaleVariables) {
  const Environment stale{{"RANK", "0"}, {"WORLD_SIZE", "8"}};
  EXPECT_EQ(who(open_mpi() + srun() + stale), who(open_mpi()));
  EXPECT_THAT(who(srun() + stale + Environment{{"TORCHELASTIC_RUN_ID", "x"}}),
              FieldsAre(Launcher::torchrun, 0, 8, 0, 8));
}

TEST(Launch, ABatchScriptIsNotARank) {
  EXPECT_EQ(who({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}), who({}));
}

TEST(Launch, WhatIsTypedIntoSrunsShellIsAlone) {
  const Environment step{{"SLURM_PROCID", "0"},
                         {"SLURM_STEP_NUM_TASKS", "4"},
                         {"SLURM_STEP_TASKS_PER_NODE", "4"},
                         {"SLURM_PTY_PORT", "1"}};
  EXPECT_EQ(who(step), who({}));
  EXPECT_THAT(who(step + Environment{{"SLURM_TASK_PID", std::to_string(getpid())}}),
              FieldsAre(Launcher::srun, 0, 4, 0, 4));
}

TEST(Launch, WithoutALocalSizeOnlyLoopbackProvesOneHost) {
  const auto one_host = [](const Environment& more) {
    return detect_launch(more + Environment{{"RANK", "1"}, {"WORLD_SIZE", "2"}}).one_host();
  };
  EXPECT_FALSE(one_host({{"MASTER_ADDR", "gpu03"}}));
  EXPECT_TRUE(one_host({{"MASTER_ADDR", "gpu03"}, {"LOCAL_WORLD_SIZE", "2"}}));
  EXPECT_TRUE(one_host({{"MASTER_ADDR", "localhost"}}));
}

TEST(Launch, RefusesNonsense) {
  EXPECT_THAT([] { who({{"RANK", "one"}, {"WORLD_SIZE", "2"}}); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("RANK is \"one\"")));
  EXPECT_THAT([] { who({{"RANK", "2"}, {"WORLD_SIZE", "2"}}); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("rank 2 of 2")));
}

}  // namespace
}  // namespace lockstep::launcher
