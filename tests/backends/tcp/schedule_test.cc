// Tests the algorithms between hosts without I/O, which allows more ranks than threads would.
#include <algorithm>
#include <bit>
#include <catch2/catch.hpp>
#include <functional>
#include <string>

#include "backends/tcp/schedule.h"
#include "team.h"

namespace hvd::testing {
namespace {

// A formula for each cache line of a chunk, such as "(0+1)".
using Lines = std::vector<std::string>;
using Plan = std::function<Schedule(const SchedulePlanner&)>;

std::vector<Schedule> routes_of(int size, std::size_t chunk, const Plan& plan) {
  std::vector<Schedule> schedules;
  schedules.reserve(size);
  for (int rank = 0; rank < size; ++rank) schedules.push_back(plan({size, rank, chunk}));
  return schedules;
}

void play(const std::vector<Schedule>& schedules, std::vector<Lines>& ranks) {
  const auto size = static_cast<int>(ranks.size());
  for (std::size_t index = 0; index < schedules.front().size(); ++index) {
    const std::vector<Lines> before = ranks;
    for (int rank = 0; rank < size; ++rank) {
      const Hop& hop = schedules[rank].at(index);
      if (hop.sent.size + hop.received.size == 0) continue;
      const Hop& other = schedules[hop.peer].at(index);
      expect(other.peer == rank && other.sent.size == hop.received.size, "hops do not match");
      expect(std::ranges::count(Hypercube::neighbours_in_any_turn(size, rank), hop.peer) == 1,
             "a hop has no connection");
      for (std::size_t line = 0; line < hop.received.size / kCacheLine; ++line) {
        const std::string& theirs = before[hop.peer][other.sent.offset / kCacheLine + line];
        std::string& own = ranks[rank][hop.received.offset / kCacheLine + line];
        const auto& [low, high] = hop.peer < rank ? std::pair(theirs, own) : std::pair(own, theirs);
        own = hop.arrival == Hop::Arrival::kReplaces
                  ? theirs
                  : std::string("(").append(low).append("+").append(high).append(")");
      }
    }
  }
}

std::vector<Lines> numbered(int size, std::size_t lines) {
  std::vector<Lines> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) ranks.emplace_back(lines, std::to_string(rank));
  return ranks;
}

// The first ranks are summed in pairs until the number of terms is a power of two. Then
// neighbouring terms are summed in pairs until one is left.
std::string documented_sum(int size) {
  Lines terms;
  for (int rank = 0; rank < size; ++rank) terms.push_back(std::to_string(rank));
  for (std::size_t next = 0; terms.size() > 1; ++next) {
    if (std::has_single_bit(terms.size())) next = 0;
    terms[next] = "(" + terms[next] + "+" + terms[next + 1] + ")";
    terms.erase(terms.begin() + static_cast<int>(next) + 1);
  }
  return terms.front();
}

// Returns the most that any rank sends, as a multiple of the payload.
double busiest_rank(int size, std::size_t bytes, const Plan& plan) {
  const std::size_t chunks = 2 * static_cast<std::size_t>(Hypercube(size).dimensions());
  std::vector<std::size_t> sent(size);
  for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
    for (int rank = 0; rank < size; ++rank) {
      for (const Hop& hop : plan({size, rank, chunk})) sent[rank] += hop.sent.size;
    }
  }
  return static_cast<double>(std::ranges::max(sent)) / static_cast<double>(chunks * bytes);
}

TEST_CASE("every reduction follows one tree, whichever rank's turn it is") {
  for (int size = 1; size <= 19; ++size) {
    INFO(size << " ranks");
    const std::size_t lines = size;
    const std::vector expected(size, Lines(lines, documented_sum(size)));
    const Arrangement places(Hypercube(size), Partition::even(size * kCacheLine, size));
    for (const std::size_t chunk : {0, 1}) {
      for (const auto allreduce :
           {&SchedulePlanner::allreduce_by_doubling, &SchedulePlanner::allreduce_by_halving}) {
        auto ranks = numbered(size, lines);
        const auto plan = [&](const auto& each) { return (each.*allreduce)(lines * kCacheLine); };
        play(routes_of(size, chunk, plan), ranks);
        REQUIRE((ranks == expected));
      }
      auto ranks = numbered(size, lines);
      play(routes_of(size, chunk, [&](const auto& each) { return each.reducescatter(places); }),
           ranks);
      play(routes_of(size, chunk, [&](const auto& each) { return each.allgather(places); }), ranks);
      REQUIRE((ranks == expected));
    }
  }
}

TEST_CASE("a broadcast reaches every rank from any root, by each of its trees") {
  for (int size = 1; size <= 19; ++size) {
    for (int root = 0; root < size; ++root) {
      for (std::size_t chunk = 0; chunk < 8; ++chunk) {
        INFO(size << " ranks, root " << root << ", chunk " << chunk);
        auto ranks = numbered(size, 1);
        const auto plan = [&](const auto& each) { return each.broadcast(kCacheLine, root); };
        play(routes_of(size, chunk, plan), ranks);
        REQUIRE((ranks == std::vector(size, Lines{std::to_string(root)})));
      }
    }
  }
}

TEST_CASE("no rank sends much more than the least that any algorithm must") {
  const int size = GENERATE(2, 3, 5, 6, 7, 8, 24, 100, 512);
  INFO(size << " ranks");
  const std::size_t bytes = std::size_t{512} * size * kCacheLine;
  const Arrangement places(Hypercube(size), Partition::even(bytes, size));
  const double others = 1 - 1.0 / size;
  // Ranks send extra bytes only if the size is not a power of two, and most with three ranks.
  const double excess = Hypercube(size).has_extras() ? 1.125 : 1;
  CHECK(busiest_rank(size, bytes, [&](const auto& each) {
          return each.allreduce_by_halving(bytes);
        }) <= 2 * others * excess + 1e-9);
  CHECK(busiest_rank(size, bytes, [&](const auto& each) { return each.allgather(places); }) <=
        1.25);
  CHECK(busiest_rank(size, bytes, [&](const auto& each) { return each.reducescatter(places); }) <=
        1.25);
  CHECK(busiest_rank(size, bytes, [&](const auto& each) { return each.broadcast(bytes, 1); }) <=
        1.5);
}

TEST_CASE("the size limit for recursive doubling falls as the number of hosts grows") {
  constexpr std::size_t kPerLatency = 1000;
  CHECK(SchedulePlanner::prefers_doubling(2, SIZE_MAX, kPerLatency));
  for (const auto& [size, most] : {std::pair(4, 2), std::pair(512, 1)}) {
    CHECK(SchedulePlanner::prefers_doubling(size, most * kPerLatency * 9 / 10, kPerLatency));
    CHECK_FALSE(SchedulePlanner::prefers_doubling(size, (most + 1) * kPerLatency, kPerLatency));
  }
}

}  // namespace
}  // namespace hvd::testing
