// The control channel with threads for ranks, which is how ThreadSanitizer can see all of it.
#include <future>

#include <gmock/gmock.h>

#include <lockstep/comm/control/channel.h>
#include <lockstep/comm/control/deferred_checks.h>
#include <lockstep/comm/control/device_queue.h>
#include <lockstep/comm/control/introduction.h>
#include <lockstep/comm/control/wire.h>
#include <lockstep/comm/errors.h>
#include <lockstep/comm/shm/shm_exchange.h>

namespace lockstep::detail {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Returns what each rank threw.
std::vector<std::string> on_ranks(int size, Seconds timeout,
                                  const std::function<void(ControlChannel&)>& work) {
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
      ControlChannel channel(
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

void wait_for_alarm(const ControlChannel& channel) {
  while (!channel.alarm().raised()) std::this_thread::sleep_for(10ms);
}

TEST(ControlChannel, DeliversInOrderOverTcpAndSharedMemory) {
  const auto errors = on_ranks(3, 60s, [](ControlChannel& channel) {
    const auto payload = [](int rank, int round) {
      return std::string(static_cast<size_t>(round * rank) * 250, static_cast<char>('a' + rank));
    };
    for (int round = 0; round < 60; ++round) {
      if (round == 30) channel.use(make_shm_exchange(channel));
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

TEST(Connections, TheInvitationDoesNotHoldTheToken) {
  std::promise<std::string> invitation;
  const std::shared_future<std::string> invited = invitation.get_future();
  const auto token_of = [&, invited](int rank) {
    const auto introduce = [&](const std::string& own) {
      if (rank == 0) invitation.set_value(own);
      return invited.get();
    };
    return connect_ranks({.rank = rank, .size = 2, .local_size = 2}, introduce, "", 60s).token;
  };
  auto other = std::async(std::launch::async, token_of, 1);
  const uint64_t token = token_of(0);
  EXPECT_EQ(other.get(), token);
  EXPECT_EQ(invited.get().find(wire::pack(token)), std::string::npos);
}

TEST(Connections, RankZeroInvitesOnlyThoseWhoKnowTheAttempt) {
  launcher::Launch launch{.size = 2, .local_size = 2, .store_host = "localhost", .attempt = "a"};
  launch.store_port = Socket::listen({}).local_address().port;
  const Introduction host = introduce_directly(launch, "", 60s);
  host("come in");
  launch.rank = 1;
  EXPECT_EQ(introduce_directly(launch, "", 60s)({}), "come in");
  launch.attempt = "b";
  EXPECT_THAT([&] { introduce_directly(launch, "", 200ms)({}); },
              testing::ThrowsMessage<std::runtime_error>(HasSubstr("missing: rank 0")));
}

TEST(ControlChannel, NoDataMovesWhenTheCallsDiffer) {
  const auto errors = on_ranks(2, 60s, [](ControlChannel& channel) {
    const Call call{
        .operation = "all_reduce", .dtype = channel.rank() == 0 ? "Float" : "Long", .elements = 1};
    channel.queue().wait(channel.post(call, {}, [](auto&) { ADD_FAILURE() << "it ran"; }));
  });
  EXPECT_THAT(errors, Each(AllOf(HasSubstr("rank 0: all_reduce of 1 Float"),
                                 HasSubstr("rank 1: all_reduce of 1 Long"))));
}

TEST(DeferredChecks, WaitForTheLastRanksValue) {
  std::array<DeferredChecks, 2> ranks;
  const auto join = [](const auto& values) { return std::optional(values[0] + values[1]); };
  const auto exchange = [&] {
    const std::vector sent{ranks[0].append_to("zero"), ranks[1].append_to("")};
    std::vector<std::optional<std::string>> errors;
    for (DeferredChecks& rank : ranks) {
      std::vector<std::string> payloads = sent;
      errors.push_back(rank.take_from(payloads));
      EXPECT_THAT(payloads, ElementsAre("zero", ""));
    }
    return errors;
  };
  ranks[1].add("key", "b", join);
  EXPECT_THAT(exchange(), Each(std::nullopt));
  ranks[0].add("key", "a", join);
  EXPECT_THAT(exchange(), Each(std::optional<std::string>("ab")));
  EXPECT_THAT(exchange(), Each(std::nullopt));
}

TEST(ControlChannel, ATimeoutNamesTheLateRank) {
  const auto errors = on_ranks(3, 300ms, [](ControlChannel& channel) {
    if (channel.rank() == 1) wait_for_alarm(channel);
    channel.gather({.operation = "barrier"});
  });
  EXPECT_THAT(errors, Each(HasSubstr("in barrier, waiting for rank 1.")));
}

TEST(ControlChannel, TimesADeviceThatTheHostHasLeftBehind) {
  std::atomic<int> aborted = 0;
  const auto errors = on_ranks(2, 300ms, [&](ControlChannel& channel) {
    channel.gather({.operation = "all_reduce"});
    channel.watchdog().set_device(
        {.unfinished = [] { return RankStatus{.sequence = 1, .call = "all_reduce"}; },
         .abort = [&] { ++aborted; }});
    while (aborted < 2) std::this_thread::sleep_for(10ms);
    channel.alarm().check();
  });
  EXPECT_THAT(errors, Each(HasSubstr("although every rank has arrived")));
}

TEST(ControlChannel, GivesAnExchangeTimeAfterItsLastRankHasArrived) {
  std::array<std::atomic<bool>, 2> arrived{};
  const auto errors = on_ranks(2, 1s, [&](ControlChannel& channel) {
    std::atomic<bool>& own = arrived.at(channel.rank());
    channel.gather({.operation = "barrier"});
    channel.watchdog().set_device({.unfinished = [&own] {
      return own ? std::optional(RankStatus{.sequence = 2, .call = "broadcast"}) : std::nullopt;
    }});
    if (channel.rank() == 1) {
      channel.progress().enter_slow_section("reading");
      std::this_thread::sleep_for(900ms);
    }
    const auto began = Clock::now();
    own = true;
    wait_for_alarm(channel);
    EXPECT_GT(Clock::now() - began, 400ms);
    channel.alarm().check();
  });
  EXPECT_THAT(errors, Each(HasSubstr("although every rank has arrived")));
}

TEST(DeviceQueue, AQuestionThatHangsDoesNotHoldUpTheWatchdog) {
  std::atomic<bool> asked = false;
  std::atomic<bool> answers = false;
  std::promise<std::string> failure;
  DeviceQueue queue([&](const Call& call, const std::exception& error) {
    failure.set_value(call.operation + ": " + error.what());
  });
  queue.push({1, {.operation = "first"}, [] { return true; }});
  queue.push({2, {.operation = "second"}, [&] {
                asked = true;
                asked.notify_all();
                answers.wait(false);
                return true;
              }});
  asked.wait(false);
  queue.push({3, {.operation = "third"}, []() -> bool { throw std::runtime_error("lost"); }});
  EXPECT_EQ(queue.oldest()->sequence, 2U);
  answers = true;
  answers.notify_all();
  EXPECT_EQ(failure.get_future().get(), "third: lost");
}

TEST(TaskQueue, AnErrorFailsThatTaskAndAllLaterOnes) {
  TaskQueue queue;
  const auto first = queue.push([] {});
  queue.push([] { throw std::runtime_error("no"); });
  const auto third = queue.push([] { ADD_FAILURE() << "it ran"; });
  queue.start(third);
  EXPECT_THROW(queue.wait(third), std::runtime_error);
  EXPECT_NO_THROW(queue.wait(first));
}

TEST(Stall, ASlowSectionCoversOnlyItsOwnRank) {
  const PeerStatus waiting{RankStatus{.sequence = 5, .call = "barrier", .waiting = true}, ""};
  const PeerStatus in_slow_section{RankStatus{.sequence = 4, .in_slow_section = true}, ""};
  const Stall allowed = explain_stall(0, {waiting, in_slow_section}, 1s);
  EXPECT_FALSE(allowed.fatal);
  EXPECT_THAT(allowed.report.summary, HasSubstr("still waiting in barrier for rank 1"));
  const Stall stall = explain_stall(0, {waiting, in_slow_section, {{}, "any at loop.cpp:7"}}, 1s);
  EXPECT_TRUE(stall.fatal);
  EXPECT_THAT(stall.report.details,
              AllOf(HasSubstr("missing: rank 2\n"), HasSubstr("last seen in any at loop.cpp:7")));
}

TEST(StragglerDetector, NamesOnlyARankThatIsNearlyAlwaysLast) {
  const auto lines = [](const auto& last_at) {
    StragglerDetector stragglers(0, 3);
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

TEST(StragglerDetector, RanksThatTakeTurnsAccuseNobodyAndRankZeroAccusesItself) {
  const auto said_when = [](bool take_turns, bool shares_memory) {
    std::string said;
    const LogHandler earlier = set_log_handler([&](std::string_view lines) { said += lines; });
    on_ranks(2, 60s, [&](ControlChannel& channel) {
      if (shares_memory) channel.use(make_shm_exchange(channel));
      for (int round = 0; round < 140; ++round) {
        if (channel.rank() == (take_turns ? round % 2 : 0)) std::this_thread::sleep_for(50ms);
        channel.gather({.operation = "barrier"});
      }
    });
    set_log_handler(earlier);
    return said;
  };
  EXPECT_EQ(said_when(/*take_turns=*/true, /*shares_memory=*/true), "");
  EXPECT_THAT(said_when(/*take_turns=*/false, /*shares_memory=*/false),
              testing::StartsWith("[rank 0] warning: rank 0 is nearly always last"));
}

TEST(StragglerDetector, ASlowMomentInALongRunDoesNotCount) {
  StragglerDetector stragglers(0, 2);
  for (int step = 0; step < 3000; ++step) {
    const auto waited = step >= 2000 && step < 2100 ? 50ms : 3ms;
    ASSERT_EQ(stragglers.note(1, waited, Clock::time_point(step * 100ms)), std::nullopt);
  }
}

TEST(StragglerDetector, JitterHidesNobodyAndOneLongWaitAccusesNobody) {
  StragglerDetector jittery(0, 3);
  StragglerDetector saving(0, 3);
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
