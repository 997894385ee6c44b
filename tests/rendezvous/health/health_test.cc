// PingTracker, and what heartbeats say about stalls.
#include <catch2/catch.hpp>

#include "rendezvous/health/ping.h"
#include "rendezvous/health/stall_inspector.h"

namespace hvd {
namespace {

using Catch::Contains;
using std::chrono::seconds;
using Ids = std::vector<PingTracker::Id>;

TEST_CASE("nobody is pinged twice, and only an unanswered ping counts as silence") {
  PingTracker pings;
  pings.watch(1, seconds(4));
  pings.watch(2, seconds(4));
  CHECK(pings.advance(seconds(9)) == Ids{1, 2});
  CHECK_FALSE(pings.has_answers());
  pings.hear(1);
  CHECK(pings.advance(seconds(2)) == Ids{1});
  CHECK((pings.is_overdue(2) && !pings.is_overdue(1) && pings.expired().empty()));
  CHECK(pings.advance(seconds(2)).empty());
  CHECK(pings.expired() == Ids{2});
  pings.hear(2);
  CHECK(pings.expired().empty());
}

TEST_CASE("after an outage, a late answer gets as long again, and then the limit") {
  PingTracker pings;
  pings.watch(1, seconds(30));
  pings.advance({});
  pings.advance(seconds(28));
  pings.excuse(1);
  pings.advance(seconds(28));
  CHECK_FALSE(pings.is_overdue(1));
  SECTION("no answer comes") { pings.advance(seconds(29)); }
  SECTION("an answer ends the excuse") {
    pings.hear(1);
    pings.advance({});
    pings.advance(seconds(29));
  }
  CHECK(pings.expired().empty());
  pings.advance(seconds(1));
  CHECK(pings.expired() == Ids{1});
}

Wait named(const std::string& name, const std::string& kind = "ALLREDUCE") {
  return {.key = std::hash<std::string>()(name), .ticket = name.size(), .kind = kind, .name = name};
}

QueueActivity blocked_in(const std::vector<Wait>& waits, int process_set = 0) {
  return {.process_set = process_set,
          .waits = waits,
          .pending_count = waits.size(),
          .is_blocked = true};
}

// Three ranks, which warn after a minute.
class Stalls {
 protected:
  // Advances the time, and returns all stalls that are reported meanwhile.
  std::vector<StallReport> pass(int time) {
    std::vector<StallReport> reports;
    for (; time > 0; --time) {
      table.advance(seconds(1));
      if (const auto report = inspector.inspect(table)) reports.push_back(*report);
    }
    return reports;
  }

  WaitTable table{3};
  StallInspector inspector{{.stall_warning_seconds = 60}};
};

TEST_CASE_METHOD(Stalls, "a slow rank is named once a period, and is the one most awaited") {
  table.update(0, {{}});
  for (const int rank : {1, 2}) table.update(rank, {blocked_in({named("loss")})});
  CHECK(pass(59).empty());
  const auto reports = pass(62);
  REQUIRE(reports.size() == 2);
  CHECK_THAT(reports[0].text, Contains("ranks 1-2 wait for rank 0 in ALLREDUCE 'loss'") &&
                                  Contains("Missing ranks:\n0: [loss]\n") && !Contains("deadlock"));
  CHECK(table.rows()[0].awaited == seconds(121));
  CHECK(table.rows()[1].awaited == seconds(0));
}

TEST_CASE_METHOD(Stalls, "a name cannot forge a line of the report, or redraw the terminal") {
  table.update(1, {blocked_in({named("gr\u00f6\u00dfe\n2: [x]\x1b[2J\u009b")})});
  const std::string shown = "gr\u00f6\u00dfe\\x0a2: [x]\\x1b[2J\\x9b";
  CHECK_THAT(pass(60).at(0).text, Contains("'" + shown + "'") && Contains("0: [" + shown + "]"));
}

TEST_CASE_METHOD(Stalls, "nothing is reported where nobody is missing") {
  SECTION("in a long transfer") {
    for (const int rank : {0, 1, 2}) table.update(rank, {blocked_in({named("big")})});
  }
  SECTION("in a process set that the others are not in") {
    table.declare_set(1, {0, 1});
    for (const int rank : {0, 1}) table.update(rank, {blocked_in({named("big")}, 1)});
  }
  SECTION("in a join, while the others have data") {
    QueueActivity joined = blocked_in({named("join", "JOIN")});
    joined.has_joined = true;
    table.update(0, {joined});
    for (const int rank : {1, 2}) table.update(rank, {blocked_in({named("big")})});
  }
  SECTION("with a receive that was only posted") {
    table.update(0, {{.is_pairwise = true, .waits = {named("stop", "RECV")}}});
  }
  CHECK(pass(200).empty());
}

TEST_CASE_METHOD(Stalls, "a send that is held back is reported with its cause") {
  const auto blocked_by_rank_two = [](const std::string& kind) {
    QueueActivity queue = blocked_in({named("x", kind)});
    queue.is_pairwise = true;
    queue.waits.front().peer = 2;
    return queue;
  };
  table.update(0, {blocked_by_rank_two("RECV")});
  table.update(1, {blocked_by_rank_two("SEND")});
  const bool is_deadlock = GENERATE(true, false);
  if (is_deadlock) table.update(2, {blocked_in({named("loss")})});
  const auto reports = pass(is_deadlock ? 10 : 60);
  REQUIRE(reports.size() == 1);
  CHECK_THAT(reports[0].text, Contains("rank 0 waits for rank 2 in RECV 'x'") &&
                                  Contains("rank 1 waits for rank 2 in SEND 'x'") &&
                                  Contains("rank 2 has buffered 1 GiB from rank 1") &&
                                  !Contains("Most likely"));
}

TEST_CASE_METHOD(Stalls, "an operation that reuses a name does not inherit the earlier one's age") {
  for (std::uint64_t step = 0; step < 10; ++step) {
    Wait wait = named("loss");
    wait.ticket = step;
    table.update(0, {blocked_in({wait})});
    CHECK(pass(30).empty());
  }
}

TEST_CASE_METHOD(Stalls, "a deadlock is reported early, with its likely cause") {
  std::string likely;
  SECTION("names") {
    for (const int rank : {0, 1, 2})
      table.update(rank, {blocked_in({named(std::to_string(rank))})});
    likely = "the ranks gave one operation different names";
  }
  SECTION("rank 0 alone") {
    table.update(0, {blocked_in({named("metric")})});
    for (const int rank : {1, 2}) table.update(rank, {blocked_in({named("w"), named("bb")})});
    likely = "only some ranks run a collective";
  }
  SECTION("a batch too many") {
    table.update(2, {blocked_in({named("w"), named("bb")})});
    for (const int rank : {0, 1}) table.update(rank, {blocked_in({named("metric")})});
    likely = "uneven data";
  }
  const auto reports = pass(30);
  REQUIRE(reports.size() == 1);
  CHECK_THAT(reports[0].text, Contains("nothing can match") && Contains("Most likely, " + likely));
}

TEST_CASE_METHOD(Stalls,
                 "a list that is cut shows a rank missing only from the keys that it covers") {
  const auto with_key = [](std::uint64_t key) { return Wait{key, key, "ALLREDUCE", "x"}; };
  QueueActivity cut = blocked_in({with_key(2), with_key(4)});
  cut.is_cut = true;
  table.update(0, {cut});
  for (const int rank : {1, 2}) table.update(rank, {blocked_in({with_key(3), with_key(5)})});
  std::map<std::uint64_t, std::vector<int>> missing;
  for (const OpenOperation& open : table.open_operations()) missing[open.wait.key] = open.missing;
  CHECK(missing == decltype(missing){{2, {1, 2}}, {3, {0}}, {4, {1, 2}}, {5, {}}});
}

// Returns the activity of a rank whose oldest unfinished launch, number 5 of the global process
// set, is in this stage.
Activity on_gpu(Wait::Stage stage) {
  const Wait wait{.key = 5, .ticket = 5, .kind = "ALLREDUCE", .name = "loss", .stage = stage};
  return {{},
          {.is_on_gpu = true,
           .waits = {wait},
           .is_blocked = stage != Wait::Stage::kQueued,
           .finished_count = 4}};
}

TEST_CASE_METHOD(Stalls, "work that hangs on GPUs names the rank whose GPU is behind, or NCCL") {
  using enum Wait::Stage;
  for (const int rank : {0, 1}) table.update(rank, on_gpu(kInNccl));
  std::string awaited = "rank 2";
  SECTION("its inputs are not ready") { table.update(2, on_gpu(kQueued)); }
  SECTION("it has not launched it, and is blocked in something else") {
    table.update(2, {blocked_in({named("other")}), {.is_on_gpu = true, .finished_count = 4}});
  }
  SECTION("it has finished its own part") {
    table.update(2, {{}, {.is_on_gpu = true, .finished_count = 5}});
    awaited = "NCCL";
  }
  const auto reports = pass(60);
  REQUIRE(reports.size() == 1);
  CHECK_THAT(reports[0].text,
             Contains("ranks 0-1 wait for " + awaited + " in ALLREDUCE 'loss' on the GPU") &&
                 !Contains("deadlock"));
  CHECK(table.rows()[0].finished_count == 0);
}

TEST_CASE_METHOD(Stalls, "GPUs that all compute, or all stage a long transfer, are no stall") {
  const Wait::Stage stage = GENERATE(Wait::Stage::kQueued, Wait::Stage::kStaged);
  for (const int rank : {0, 1, 2}) table.update(rank, on_gpu(stage));
  CHECK(pass(200).empty());
}

TEST_CASE_METHOD(Stalls, "a shutdown blames those who are missing and wait for nothing") {
  inspector = StallInspector({.stall_warning_seconds = 60, .stall_shutdown_seconds = 5});
  Wait receive = named("message", "RECV");
  receive.peer = 2;
  table.update(0, {blocked_in({named("loss")})});
  table.update(1, {{}, {.is_pairwise = true, .waits = {receive}, .is_blocked = true}});
  const auto reports = pass(5);
  REQUIRE(reports.size() == 1);
  CHECK(reports[0].culprits == std::vector{2});
  CHECK_THAT(reports[0].text,
             Contains("1!: [loss]\n2!: [loss, message]") && Contains("Will shutdown"));
}

// Three ranks that are blocked on different names, and send a heartbeat each second.
class Deadlock : public Stalls {
 protected:
  Deadlock() {
    inspector = StallInspector({.stall_warning_seconds = 60, .deadlock_shutdown_seconds = 600});
    for (const int rank : {0, 1, 2})
      activity.push_back({blocked_in({named(std::to_string(rank))})});
  }

  bool ends_within(int time) {
    for (; time > 0; --time) {
      for (const int rank : answering) table.update(rank, activity[rank], rank != working);
      const auto reports = pass(1);
      if (!reports.empty() && !reports[0].cause.empty()) return true;
    }
    return false;
  }

  std::vector<Activity> activity;
  std::vector<int> answering{0, 1, 2};
  int working = -1;
};

TEST_CASE_METHOD(Deadlock, "a deadlock ends the job after its limit") {
  CHECK_FALSE(ends_within(599));
  CHECK(ends_within(2));
}

TEST_CASE_METHOD(Deadlock, "whatever may still end a deadlock starts its time again") {
  REQUIRE_FALSE(ends_within(590));
  const std::vector<Activity> before = activity;
  SECTION("another thread works") { working = 1; }
  SECTION("a rank is stopped") { answering = {0, 2}; }
  SECTION("a rank is not blocked") { activity[1][0].is_blocked = false; }
  SECTION("a transfer runs") { activity[1][0].is_transferring = true; }
  SECTION("a kernel runs") { activity[1].push_back(on_gpu(Wait::Stage::kQueued).back()); }
  CHECK_FALSE(ends_within(2000));
  activity = before;
  answering = {0, 1, 2};
  working = -1;
  CHECK_FALSE(ends_within(599));
  CHECK(ends_within(2));
}

}  // namespace
}  // namespace hvd
