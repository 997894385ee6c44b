#include <catch2/catch.hpp>
#include <csignal>
#include <map>
#include <random>

#include "launcher/supervisor/supervisor.h"

namespace hvd::launcher {
namespace {

using action::Announce;
using action::EndRank;
using action::KillHost;
using Catch::Contains;
using Lines = std::vector<std::string>;

// Ranks 0 and 1 on host a, and rank 2 on host b, with a clock that jumps.
class ThreeRanks {
 public:
  explicit ThreeRanks(Timeouts timeouts = {})
      : supervisor(place_ranks({{"a", 2}, {"b", 1}}, 3), timeouts) {
    tell(event::TimePassed{});
  }

  Actions tell(const Event& event) { return supervisor.handle(event, now); }
  Actions exit(int rank, int code, std::optional<int> first_to_leave = std::nullopt) {
    return tell(event::RankExited{rank, {.code = code}, first_to_leave});
  }
  Actions reach_deadline() {
    now = supervisor.next_deadline().value();
    return tell(event::TimePassed{});
  }
  int status() const { return supervisor.outcome().status; }
  std::string last_line() const { return supervisor.outcome().lines.back(); }

  Supervisor supervisor;
  Time now;
};

Actions orders_in(Actions actions) {
  std::erase_if(actions, [](const Action& step) { return std::holds_alternative<Announce>(step); });
  return actions;
}

TEST_CASE_METHOD(ThreeRanks, "a rank that succeeds stops nobody") {
  CHECK(exit(0, 0).empty());
  CHECK_FALSE(supervisor.next_deadline());
  CHECK(exit(1, 0).empty());
  CHECK(exit(2, 0).empty());
  tell(event::AgentEnded{0});
  CHECK_FALSE(supervisor.is_over());
  tell(event::AgentEnded{1});
  CHECK(supervisor.is_over());
  CHECK(status() == 0);
  CHECK(supervisor.outcome().lines.empty());
}

TEST_CASE_METHOD(ThreeRanks, "a failure ends the rest, with SIGKILL after five seconds") {
  CHECK(exit(2, 7) == Actions{Announce{"Process 2 exit with status code 7."},
                              Announce{"Terminating remaining workers after failure of Process 2."},
                              EndRank{0, SIGTERM}, EndRank{1, SIGTERM}});
  CHECK(tell(event::RankExited{0, {.signal = SIGTERM}}).empty());
  CHECK(tell(event::TimePassed{}).empty());
  CHECK(reach_deadline() == Actions{KillHost{0}, KillHost{1}});
  CHECK(now.time_since_epoch() == std::chrono::seconds(5));
  CHECK(status() == 7);
  CHECK(last_line() == "horovodrun: rank 2 on b exited with status 7");
}

TEST_CASE_METHOD(ThreeRanks, "the rank that left first is spared while a peer fails") {
  CHECK(orders_in(exit(0, 1, 2)) == Actions{EndRank{1, SIGTERM}});

  SECTION("and is blamed if it fails too") {
    exit(1, 1, 2);
    CHECK(exit(2, 7, 2).back() ==
          Action{Announce{"Terminating remaining workers after failure of Process 2."}});
    CHECK(status() == 7);
    CHECK(last_line() == "horovodrun: rank 2 on b exited with status 7");
  }
  SECTION("and is only mentioned if it succeeds") {
    exit(2, 0, 2);
    CHECK(status() == 1);
    CHECK_THAT(last_line(), Contains("rank 0 on a exited") && Contains("rank 2 on b had left"));
  }
  SECTION("but not for ever, and our signal is not held against it") {
    CHECK(orders_in(reach_deadline()) == Actions{EndRank{2, SIGTERM}});
    tell(event::RankExited{2, {.signal = SIGTERM}, 2});
    CHECK(status() == 1);
  }
  SECTION("but not from Ctrl-C") {
    CHECK(orders_in(tell(event::Interrupted{SIGINT})) == Actions{EndRank{2, SIGINT}});
  }
  SECTION("and its agent is blamed if that is lost") {
    tell(event::AgentEnded{1, "it crashed"});
    CHECK(last_line() == "horovodrun: the agent on b failed: it crashed");
  }
}

TEST_CASE_METHOD(ThreeRanks, "an interrupt is passed on once, and a second Ctrl-C kills") {
  CHECK(tell(event::Interrupted{SIGINT}) ==
        Actions{EndRank{0, SIGINT}, EndRank{1, SIGINT}, EndRank{2, SIGINT}});
  CHECK(tell(event::Interrupted{SIGTERM}).empty());
  CHECK(tell(event::Interrupted{SIGINT}) == Actions{KillHost{0}, KillHost{1}});
  exit(0, 130);
  CHECK(status() == 1);
  CHECK_THAT(last_line(), Contains("SIGINT"));
}

TEST_CASE_METHOD(ThreeRanks, "a lost agent ends the other hosts") {
  CHECK(tell(event::AgentEnded{0, "it crashed"}) == Actions{EndRank{2, SIGTERM}});
  CHECK(status() == 1);
}

TEST_CASE_METHOD(ThreeRanks, "a host that cannot start ends the others, and is alone to blame") {
  CHECK(tell(event::StartFailed{1, "no key"}) == Actions{EndRank{0, SIGTERM}, EndRank{1, SIGTERM}});
  CHECK(tell(event::StartFailed{0}).empty());
  CHECK(supervisor.is_over());
  CHECK(status() == 1);
  CHECK(supervisor.outcome().lines ==
        std::vector<std::string>{"horovodrun: cannot start ranks on b: no key"});
}

TEST_CASE_METHOD(ThreeRanks, "a host that outlasts SIGKILL is named and given up") {
  for (const int rank : {0, 1, 2}) exit(rank, 0);
  tell(event::AgentEnded{0});
  CHECK(reach_deadline() == Actions{KillHost{1}});
  reach_deadline();
  CHECK(supervisor.is_over());
  CHECK(status() == 1);
  CHECK_THAT(last_line(), Contains("gave up waiting for b"));
}

TEST_CASE_METHOD(ThreeRanks, "ranks that use the library get two seconds to act on their errors") {
  tell(event::LibraryUsed{});
  CHECK(orders_in(tell(event::RankExited{2, {.signal = SIGSEGV}, 2, {"one", "two"}})).empty());
  tell(server_event::Interrupted{0, "ALLREDUCE 'x'"});
  tell(server_event::Interrupted{1, "ALLREDUCE 'x'"});
  exit(0, 1, 2);
  CHECK(reach_deadline() == Actions{EndRank{1, SIGTERM}});
  CHECK(now.time_since_epoch() == std::chrono::seconds(2));
  CHECK(supervisor.outcome().lines ==
        Lines{"horovodrun: the job failed, because a process ended with non-zero status",
              "Process name: 2", "Exit code: 139", "horovodrun: the last error output of rank 2:",
              "    one", "    two", "horovodrun: meanwhile, ranks 0-1 were in ALLREDUCE 'x'",
              "horovodrun: rank 2 on b was killed by signal 11 (SIGSEGV)"});
}

TEST_CASE_METHOD(ThreeRanks,
                 "a rank that succeeds too early is the cause of the errors it causes") {
  const bool exits_first = GENERATE(true, false);
  if (exits_first) exit(2, 0, 2);
  tell(server_event::Interrupted{0, "BARRIER"});
  exit(0, 1, 2);
  if (!exits_first) exit(2, 0, 2);
  CHECK(status() == 1);
  CHECK(last_line() == "horovodrun: rank 2 on b exited with status 0 while others still needed it");
}

TEST_CASE_METHOD(ThreeRanks, "a frozen rank is killed at once, and stays the cause") {
  tell(event::LibraryUsed{});
  CHECK(tell(event::RankFroze{1, "is stopped"}) == Actions{EndRank{1, SIGKILL}});
  exit(0, 1, 1);
  CHECK(tell(event::RankExited{1, {.signal = SIGKILL}, 1}).empty());
  CHECK(status() == 1);
  CHECK(last_line() == "horovodrun: rank 1 on a is stopped");
}

TEST_CASE_METHOD(ThreeRanks, "an error that the ranks recover from is not blamed for a later one") {
  tell(server_event::Failed{Fault::kReported, "rank 1 on a gave up", {1}});
  CHECK_FALSE(supervisor.next_deadline());
  const bool forms_again = GENERATE(true, false);
  if (forms_again) tell(server_event::Formed{{0, 1, 2}});
  tell(server_event::Interrupted{2, "BARRIER"});
  exit(2, 7);
  CHECK(last_line() == (forms_again ? "horovodrun: rank 2 on b exited with status 7"
                                    : "horovodrun: rank 1 on a gave up"));
}

TEST_CASE_METHOD(ThreeRanks, "a cut link fails the job even if every rank then succeeds") {
  tell(server_event::Failed{Fault::kLink, "the link is cut", {0, 2}});
  for (const int rank : {0, 1, 2}) exit(rank, 0);
  CHECK(status() == 1);
  CHECK(last_line() == "horovodrun: the link is cut");
}

class ScheduledRanks : public ThreeRanks {
 public:
  ScheduledRanks()
      : ThreeRanks({.preemption = std::chrono::hours(1), .warning = std::chrono::minutes(10)}) {}

  // Lets time pass until the supervisor gives an order, and returns that.
  Actions next_orders() {
    for (;;) {
      if (Actions orders = orders_in(reach_deadline()); !orders.empty()) return orders;
    }
  }
};

TEST_CASE_METHOD(ScheduledRanks, "nothing shortens the time that a scheduler's signal gives") {
  const int signal = GENERATE(SIGTERM, SIGINT);
  const bool fails_first = GENERATE(true, false);
  if (fails_first) exit(0, 1);
  tell(event::Interrupted{signal, /*is_preemption=*/true});
  exit(0, 1);
  CHECK(tell(event::Interrupted{signal, /*is_preemption=*/true}).empty());
  CHECK(tell(event::RankFroze{1, "is frozen"}).empty());
  CHECK(tell(event::OutputClosed{}).empty());
  CHECK(tell(event::AgentEnded{1, "it crashed"}).empty());
  CHECK(next_orders() == Actions{KillHost{0}});
  CHECK(now.time_since_epoch() == std::chrono::hours(1));
  tell(event::RankExited{1, {.signal = SIGKILL}});
  CHECK_THAT(
      supervisor.outcome().lines.end()[-2],
      Contains("killed rank 1 after a grace period of 3600 s") && Contains("--grace-period"));
}

TEST_CASE_METHOD(ScheduledRanks, "a failure or Ctrl-C under a scheduler gets the usual time") {
  tell(GENERATE(Event(event::Interrupted{SIGINT}), Event(event::RankExited{0, {.code = 1}})));
  CHECK(next_orders() == Actions{KillHost{0}, KillHost{1}});
  CHECK(now.time_since_epoch() == std::chrono::seconds(5));
}

TEST_CASE_METHOD(ScheduledRanks, "a rank that exits on a scheduler's warning ends nobody soon") {
  const bool dies_of_it = GENERATE(true, false);
  if (!dies_of_it) tell(event::Warned{});
  const ExitStatus how = dies_of_it ? ExitStatus{.signal = SIGUSR1} : ExitStatus{.code = 1};
  CHECK(orders_in(tell(event::RankExited{0, how})).empty());
  now += std::chrono::minutes(1);
  tell(event::Warned{});  // Only the first counts.
  CHECK(next_orders() == Actions{EndRank{1, SIGTERM}, EndRank{2, SIGTERM}});
  CHECK(now.time_since_epoch() == std::chrono::minutes(10));
}

Event random_event(std::mt19937& random) {
  const auto below = [&](unsigned limit) { return static_cast<int>(random() % limit); };
  switch (below(10)) {
    case 0:
      return event::Interrupted{below(2) == 0 ? SIGINT : SIGTERM};
    case 1:
      return event::AgentEnded{below(2), "it crashed"};
    case 2:
      return event::OutputClosed{};
    case 3:
      return event::TimePassed{};
    default:
      return event::RankExited{below(3), {.code = below(3)}, below(3)};
  }
}

TEST_CASE("in any order of events, no rank is told to end twice and a failing job ends") {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    ThreeRanks job;
    std::map<int, int> requests;
    const auto count = [&](const Actions& actions) {
      for (const Action& step : actions) {
        if (const auto* end = std::get_if<EndRank>(&step)) REQUIRE(++requests[end->worker] == 1);
      }
    };
    for (int step = 0; step < 6; ++step) {
      job.now += std::chrono::seconds(random() % 3);
      count(job.tell(random_event(random)));
    }
    if (job.status() == 0) continue;
    for (int step = 0; step < 3 && !job.supervisor.is_over(); ++step) count(job.reach_deadline());
    REQUIRE(job.supervisor.is_over());
    REQUIRE(job.status() != 0);
  }
}

}  // namespace
}  // namespace hvd::launcher
