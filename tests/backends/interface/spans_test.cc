// Tests the index arithmetic that collectives use, at more sizes than tests with threads could.
#include <algorithm>
#include <catch2/catch.hpp>
#include <set>

#include "backends/interface/spans.h"
#include "backends/shm/segment.h"
#include "backends/tcp/schedule.h"

namespace hvd {
namespace {

TEST_CASE("an even partition covers everything, and cuts only at cache lines") {
  const std::size_t total = GENERATE(as<std::size_t>(), 0, 1, 64, 65, 1000, (5ULL << 30) + 2);
  const int count = GENERATE(1, 2, 7, 64);
  const Partition parts = Partition::even(total, count);
  CHECK(parts.total() == total);
  CHECK(parts.largest() <= total / count + kCacheLine);
  for (int index = 0; index < count; ++index) {
    const Range part = parts.part(index);
    REQUIRE((part.offset % kCacheLine == 0 || part.size == 0));
  }
}

TEST_CASE("windows tile a range beyond 4 GiB, and are empty after it") {
  constexpr std::size_t kGib = std::size_t{1} << 30;
  const Range range{7, 5 * kGib + 1};
  REQUIRE(count_passes(range.size, kGib) == 6);
  CHECK(window(range, 4, kGib).offset == 4 * kGib + 7);
  CHECK(window(range, 4, kGib).size == kGib);
  CHECK(window(range, 5, kGib).size == 1);
  CHECK(window(range, 6, kGib).size == 0);
}

TEST_CASE("a range of spans is contiguous only within one piece") {
  std::array<std::byte, 16> memory{};
  OutputSpans spans(&memory[8], 4);
  spans.add(nullptr, 0);
  spans.add(memory.data(), 4);
  CHECK(spans.size() == 8);
  CHECK(spans.contiguous({1, 3}) == &memory[9]);
  CHECK(spans.contiguous({4, 4}) == memory.data());
  CHECK(spans.contiguous({3, 2}) == nullptr);
  CHECK(spans.contiguous({8, 0}) == nullptr);
}

TEST_CASE("in a hypercube of any size, neighbours are few and mutual, and blocks are distinct") {
  for (int size = 1; size <= 70; ++size) {
    INFO(size << " ranks");
    const Hypercube cube(size);
    std::set<int> blocks;
    for (int rank = 0; rank < size; ++rank) {
      const std::vector<int> neighbours = cube.neighbours(rank);
      REQUIRE(std::ssize(neighbours) <= cube.dimensions() + 1);
      REQUIRE(std::all_of(neighbours.begin(), neighbours.end(), [&](int peer) {
        const std::vector<int> theirs = cube.neighbours(peer);
        return peer != rank && peer < size && std::count(theirs.begin(), theirs.end(), rank) == 1;
      }));
      const int host = cube.rank_at(cube.corner_of(rank));
      REQUIRE(host == (cube.is_extra(rank) ? rank - 1 : rank));
      blocks.insert(cube.block_of(cube.corner_of(rank)));
    }
    REQUIRE(std::ssize(blocks) == cube.corners());
  }
}

TEST_CASE("a slot has a cache line for each rank, and at most 1 MiB") {
  const int ranks = GENERATE(1, 2, 8, 33, 100, 256);
  const std::size_t capacity = Segment::Shape::for_ranks(ranks).slot_capacity;
  CHECK(capacity % kCacheLine == 0);
  CHECK(capacity >= kCacheLine * ranks);
  CHECK(capacity <= 1 << 20);
}

}  // namespace
}  // namespace hvd
