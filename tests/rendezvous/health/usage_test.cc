// The shares of a rank's time, and who counts as a straggler.
#include <catch2/catch.hpp>

#include "rendezvous/health/usage_table.h"

namespace hvd {
namespace {

using std::chrono::seconds;
using Ranks = std::vector<int>;

QueueUsage waiting(int percent, int process_set = 0, int operations = 1) {
  return {.process_set = process_set,
          .waiting_microseconds = percent * std::uint64_t{10'000},
          .operations = static_cast<std::uint64_t>(operations)};
}

class FourRanks {
 protected:
  // Each rank spends every second as given. Returns the stragglers that are named meanwhile.
  Ranks pass(int time, const std::vector<std::vector<QueueUsage>>& queues) {
    Ranks named;
    for (; time > 0; --time) {
      for (int rank = 0; rank < 4; ++rank) usage.add(rank, {1'000'000, 2, queues[rank]});
      table.advance(seconds(1));
      if (const auto straggler = usage.find_straggler(table)) named.push_back(straggler->rank);
    }
    return named;
  }
  Ranks pass_waiting(int time, const std::vector<int>& percents, int operations = 1) {
    std::vector<std::vector<QueueUsage>> queues;
    queues.reserve(percents.size());
    for (const int percent : percents) queues.push_back({waiting(percent, 0, operations)});
    return pass(time, queues);
  }

  WaitTable table{4};
  UsageTable usage{4, seconds(60)};
};

TEST_CASE_METHOD(FourRanks, "a rank that is awaited for over a fifth of the time is named once") {
  CHECK(pass_waiting(10'000, {24, 24, 5, 24}).empty());
  CHECK(pass_waiting(59, {26, 26, 5, 26}).empty());
  CHECK(pass_waiting(1000, {26, 26, 5, 26}) == Ranks{2});
}

TEST_CASE_METHOD(FourRanks, "both ranks of a slow host are named") {
  CHECK(pass_waiting(100, {40, 40, 0, 0}) == Ranks{2, 3});
}

TEST_CASE_METHOD(FourRanks, "nobody is named where no rank is steadily late") {
  SECTION("all wait alike") { CHECK(pass_waiting(200, {50, 50, 50, 50}).empty()); }
  SECTION("one rank is early") { CHECK(pass_waiting(200, {90, 0, 0, 0}).empty()); }
  SECTION("one writes a long checkpoint") {
    CHECK(pass_waiting(30, {0, 0, 0, 0}).empty());
    CHECK(pass_waiting(500, {0, 100, 100, 100}, 0).empty());
    CHECK(pass_waiting(100, {0, 0, 0, 0}).empty());
  }
  SECTION("the stages of a pipeline wait for the first") {
    QueueUsage receives = waiting(60);
    receives.is_pairwise = true;
    CHECK(pass(200, {{}, {receives}, {receives}, {receives}}).empty());
  }
}

TEST_CASE_METHOD(FourRanks, "a rank is not blamed for the wait in another process set") {
  table.declare_set(1, {0, 1});
  CHECK(pass(100, {{waiting(0)}, {waiting(50, 1)}, {waiting(50)}, {waiting(50)}}) == Ranks{0});
}

TEST_CASE_METHOD(FourRanks, "the shares cover the last half minute, and never exceed it") {
  pass_waiting(1000, {90, 90, 90, 90});
  pass(35, {{waiting(10)}, {waiting(80), waiting(80, 1)}, {}, {}});
  const UsageTotals first = usage.recent(0);
  CHECK(first.microseconds == 35'000'000);
  CHECK(first.waiting_microseconds == 3'500'000);
  CHECK(first.steps == 70);
  CHECK(usage.recent(1).waiting_microseconds == 35'000'000);
}

}  // namespace
}  // namespace hvd
