// The control channel with threads for ranks, which is how ThreadSanitizer can see all of it.
#include <future>

#include <gmock/gmock.h>

#include <lockstep/comm/control/channel.h>
#include <lockstep/comm/shm/board.h>

namespace lockstep::detail {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Returns what each rank threw.
std::vector<std::string> on_ranks(int size, Seconds timeout,
                                  const std::function<void(Channel&)>& work) {
  std::promise<std::string> invitation;
  const std::shared_future<std::string> invited = invitation.get_future();
  std::vector<std::string> errors(size);
  std::vector<std::jthread> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, invited, rank] {
      const auto introduce = [&](const std::string& own) {
        if (rank == 0) invitation.set_value(own);
        return invited.get();
      };
      Channel channel(
          connect_ranks({.rank = rank, .size = size, .local_rank = rank, .local_size = size},
                        introduce, "", 60s),
          timeout);
      try {
        work(channel);
        channel.gather({.operation = kGoodbye});
      } catch (const std::exception& error) {
        errors[rank] = error.what();
      }
    });
  }
  ranks.clear();
  return errors;
}

void wait_for_alarm(const Channel& channel) {
  while (!channel.alarm().raised()) std::this_thread::sleep_for(10ms);
}

TEST(Channel, DeliversInOrderOverTcpAndSharedMemory) {
  const auto errors = on_ranks(3, 60s, [](Channel& channel) {
    const auto payload = [](int rank, int round) {
      return std::string(static_cast<size_t>(round * rank) * 250, static_cast<char>('a' + rank));
    };
    for (int round = 0; round < 60; ++round) {
      if (round == 30) channel.use(make_board(channel));
      bool ran = false;
      channel.queue().start(
          channel.post({.operation = "in the background"}, {}, [&](auto&) { ran = true; }));
      EXPECT_THAT(channel.gather({.operation = "gather"}, payload(channel.rank(), round)),
                  ElementsAre(payload(0, round), payload(1, round), payload(2, round)));
      EXPECT_TRUE(ran);
    }
  });
  EXPECT_THAT(errors, Each(""));
}

TEST(Channel, NoDataMovesWhenTheCallsDiffer) {
  const auto errors = on_ranks(2, 60s, [](Channel& channel) {
    const Call call{
        .operation = "all_reduce", .dtype = channel.rank() == 0 ? "Float" : "Long", .elements = 1};
    channel.queue().wait(channel.post(call, {}, [](auto&) { ADD_FAILURE() << "it ran"; }));
  });
  EXPECT_THAT(errors, Each(AllOf(HasSubstr("rank 0: all_reduce of 1 Float"),
                                 HasSubstr("rank 1: all_reduce of 1 Long"))));
}

TEST(Channel, ATimeoutNamesTheLateRank) {
  const auto errors = on_ranks(3, 300ms, [](Channel& channel) {
    if (channel.rank() == 1) wait_for_alarm(channel);
    channel.gather({.operation = "barrier"});
  });
  EXPECT_THAT(errors, Each(HasSubstr("in barrier, waiting for rank 1.")));
}

TEST(Channel, TimesADeviceThatTheHostHasLeftBehind) {
  std::atomic<int> aborted = 0;
  const auto errors = on_ranks(2, 300ms, [&](Channel& channel) {
    channel.gather({.operation = "all_reduce"});
    channel.watch().set_device(
        {.unfinished = [] { return Status{.sequence = 1, .call = "all_reduce"}; },
         .abort = [&] { ++aborted; }});
    while (aborted < 2) std::this_thread::sleep_for(10ms);
    channel.alarm().check();
  });
  EXPECT_THAT(errors, Each(HasSubstr("although every rank has arrived")));
}

TEST(Queue, AnErrorFailsThatTaskAndAllLaterOnes) {
  Queue queue;
  const auto first = queue.push([] {});
  queue.push([] { throw std::runtime_error("no"); });
  const auto third = queue.push([] { ADD_FAILURE() << "it ran"; });
  queue.start(third);
  EXPECT_THROW(queue.wait(third), std::runtime_error);
  EXPECT_NO_THROW(queue.wait(first));
}

TEST(Stall, AnExcuseCoversOnlyTheRankThatHasIt) {
  const Sighting waiting{Status{.sequence = 5, .call = "barrier", .waiting = true}, ""};
  const Sighting excused{Status{.sequence = 4, .excused = true}, ""};
  EXPECT_FALSE(explain_stall(0, {waiting, excused}, 1s));
  const auto report = explain_stall(0, {waiting, excused, {{}, "any at loop.cpp:7"}}, 1s);
  EXPECT_THAT(report.value_or(Report{}).details,
              AllOf(HasSubstr("missing: rank 2\n"), HasSubstr("last seen in any at loop.cpp:7")));
}

TEST(Stragglers, NamesOnlyARankThatIsNearlyAlwaysLast) {
  const auto lines = [](const auto& last_at) {
    Stragglers stragglers(0, 3);
    std::vector<std::string> said;
    for (int step = 0; step < 300; ++step) {
      if (const auto line = stragglers.note(last_at(step), 20ms, Clock::time_point(step * 100ms)))
        said.push_back(*line);
    }
    return said;
  };
  EXPECT_THAT(lines([](int) { return 2; }), ElementsAre(HasSubstr("rank 2 is nearly always last")));
  EXPECT_THAT(lines([](int step) { return step % 3; }), ElementsAre());
}

TEST(Stragglers, ASlowMomentInALongRunDoesNotCount) {
  Stragglers stragglers(0, 2);
  for (int step = 0; step < 3000; ++step) {
    const auto waited = step >= 2000 && step < 2100 ? 50ms : 3ms;
    ASSERT_EQ(stragglers.note(1, waited, Clock::time_point(step * 100ms)), std::nullopt);
  }
}

TEST(Stragglers, JitterHidesNobodyAndOneLongWaitAccusesNobody) {
  Stragglers jittery(0, 3);
  Stragglers saving(0, 3);
  std::string said;
  for (int step = 0; step < 100; ++step) {
    const Clock::time_point now(step * 100ms);
    said += jittery.note(2, 50ms, now).value_or("");
    said += jittery.note(1, 3ms, now).value_or("");
    EXPECT_EQ(saving.note(1 + (step % 2), step == 10 ? 10'000ms : 30ms, now), std::nullopt);
  }
  EXPECT_THAT(said, HasSubstr("rank 2 is nearly always last"));
}

}  // namespace
}  // namespace lockstep::detail
