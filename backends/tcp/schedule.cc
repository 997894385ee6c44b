#include "backends/tcp/schedule.h"

#include <algorithm>
#include <array>
#include <bit>
#include <iterator>
#include <utility>

namespace hvd {

Hypercube::Hypercube(int size, std::size_t turn)
    : dimensions_(static_cast<int>(std::bit_width(static_cast<unsigned>(size))) - 1),
      extras_(size - corners()),
      swap_(static_cast<int>(turn % 2)) {}

std::optional<int> Hypercube::companion(int rank) const {
  if (rank >= 2 * extras_) return std::nullopt;
  return rank ^ 1;
}

std::vector<int> Hypercube::neighbours(int rank) const {
  std::vector<int> ranks;
  if (const auto other = companion(rank)) ranks.push_back(*other);
  if (is_extra(rank)) return ranks;
  for (int dimension = 0; dimension < dimensions_; ++dimension) {
    ranks.push_back(partner(rank, dimension));
  }
  std::sort(ranks.begin(), ranks.end());
  return ranks;
}

std::vector<int> Hypercube::neighbours_in_any_turn(int size, int rank) {
  std::vector<int> ranks;
  std::ranges::set_union(Hypercube(size, 0).neighbours(rank), Hypercube(size, 1).neighbours(rank),
                         std::back_inserter(ranks));
  return ranks;
}

int Hypercube::block_of(int corner) const {
  int block = 0;
  for (int bit = 0; bit < dimensions_; ++bit) block = (block << 1) | ((corner >> bit) & 1);
  return block;
}

void Hop::reduce_into(std::span<std::byte> result, const std::byte* own, const std::byte* theirs,
                      int rank, const Reduction& reduction) const {
  // The lower rank's operand comes first on both sides, which matters for NaN and signed zeros.
  std::array<const std::byte*, 2> both{own, theirs};
  if (peer < rank) std::swap(both[0], both[1]);
  reduce(result.data(), both, result.size(),
         arrival == Arrival::kIsReducedLast ? reduction.without_prescale()
                                            : reduction.without_scaling());
}

Arrangement::Arrangement(const Hypercube& cube, const Partition& parts) : of_rank(parts.count()) {
  std::size_t offset = 0;
  for (int block = 0; block < cube.corners(); ++block) {
    const int host = cube.rank_at(cube.block_of(block));
    const int other = cube.companion(host).value_or(host);
    for (int rank = std::min(host, other); rank <= std::max(host, other); ++rank) {
      of_rank[rank] = {offset, parts.part(rank).size};
      offset += of_rank[rank].size;
      ranks.push_back(rank);
    }
    blocks.add(offset - blocks.total());
  }
}

// Doubling saves one step in each dimension, but sends and sums all the data in each. Halving sends
// the data less than twice and sums it less than once in total. Summing a byte takes about a
// quarter as long as sending it.
bool SchedulePlanner::prefers_doubling(int size, std::size_t bytes, std::size_t bytes_per_latency) {
  // Two ranks send the same bytes either way, and on a long link a step costs more than the sums.
  if (size == 2) return true;
  const Hypercube cube(size);
  const double others = 1 - 1.0 / cube.corners();
  const double further_copies = (cube.dimensions() - 2 * others) + (cube.dimensions() - others) / 4;
  return further_copies * static_cast<double>(bytes) <=
         static_cast<double>(cube.dimensions() * bytes_per_latency);
}

Schedule SchedulePlanner::allreduce_by_doubling(std::size_t bytes) const {
  const Range all{0, bytes};
  Schedule schedule;
  from_extra(schedule, all, Hop::Arrival::kIsReduced);
  for (int dimension = 0; dimension < cube_.dimensions(); ++dimension) {
    across(schedule, dimension, {.sent = all, .received = all, .arrival = reduction_at(dimension)});
  }
  to_extra(schedule, all);
  return schedule;
}

Schedule SchedulePlanner::allreduce_by_halving(std::size_t bytes) const {
  const Partition blocks = Partition::even(bytes, cube_.corners());
  Schedule schedule;
  from_extra(schedule, {0, bytes}, Hop::Arrival::kIsReduced);
  halve(schedule, blocks);
  double_up(schedule, blocks);
  to_extra(schedule, {0, bytes});
  return schedule;
}

Schedule SchedulePlanner::reducescatter(const Arrangement& places) const {
  Schedule schedule;
  from_extra(schedule, {0, places.blocks.total()}, Hop::Arrival::kIsReduced);
  halve(schedule, places.blocks);
  to_extra(schedule, places.of_rank[extra()]);
  return schedule;
}

Schedule SchedulePlanner::allgather(const Arrangement& places) const {
  Schedule schedule;
  from_extra(schedule, places.of_rank[extra()], Hop::Arrival::kReplaces);
  double_up(schedule, places.blocks);
  to_extra(schedule, {0, places.blocks.total()});
  return schedule;
}

// The root gives each chunk to one neighbour. That one spreads it over its half of the cube by a
// binomial tree, and the half then passes it across. With the dimensions taken in turn, every rank
// sends each byte once on average (Johnsson and Ho's edge-disjoint trees).
Schedule SchedulePlanner::broadcast(std::size_t bytes, int root) const {
  const int dimensions = cube_.dimensions();
  const int distance = cube_.corner_of(rank_) ^ cube_.corner_of(root);
  const bool comes_from_our_guest = distance == 0 && cube_.is_extra(root);
  const auto all_if = [bytes](bool condition) { return Range{0, condition ? bytes : 0}; };
  Schedule schedule;
  from_extra(schedule, all_if(comes_from_our_guest), Hop::Arrival::kReplaces);
  if (dimensions == 0) return schedule;

  const auto first = static_cast<int>(chunk_ / 2 % dimensions);
  const int half = 1 << first;
  across(schedule, first, {.sent = all_if(distance == 0), .received = all_if(distance == half)});
  int reached = half;
  for (int step = 1; step < dimensions; ++step) {
    const int dimension = (first + step) % dimensions;
    const auto has_it = [&](int corner) {
      return (corner & half) != 0 && (corner & ~reached) == 0;
    };
    across(schedule, dimension,
           {.sent = all_if(has_it(distance)),
            .received = all_if(has_it(distance ^ (1 << dimension)))});
    reached |= 1 << dimension;
  }
  const bool is_beside_root = (distance & ~half) == 0;
  across(schedule, first,
         {.sent = all_if(!is_beside_root && (distance & half) != 0),
          .received = all_if(!is_beside_root && (distance & half) == 0)});
  to_extra(schedule, all_if(!comes_from_our_guest));
  return schedule;
}

void SchedulePlanner::from_extra(Schedule& schedule, Range range, Hop::Arrival arrival) const {
  if (!cube_.has_extras()) return;
  Hop& hop = schedule.emplace_back(Hop{.arrival = arrival});
  if (const auto companion = cube_.companion(rank_)) {
    hop.peer = *companion;
    (cube_.is_extra(rank_) ? hop.sent : hop.received) = range;
  }
}

void SchedulePlanner::to_extra(Schedule& schedule, Range range) const {
  from_extra(schedule, range, Hop::Arrival::kReplaces);
  if (cube_.has_extras()) std::swap(schedule.back().sent, schedule.back().received);
}

void SchedulePlanner::across(Schedule& schedule, int dimension, Hop hop) const {
  hop.peer = cube_.partner(rank_, dimension);
  schedule.push_back(cube_.is_extra(rank_) ? Hop() : hop);
}

void SchedulePlanner::halve(Schedule& schedule, const Partition& blocks) const {
  for (int dimension = 0; dimension < cube_.dimensions(); ++dimension) {
    across(schedule, dimension,
           {.sent = half_of(blocks, dimension, false),
            .received = half_of(blocks, dimension, true),
            .arrival = reduction_at(dimension)});
  }
}

void SchedulePlanner::double_up(Schedule& schedule, const Partition& blocks) const {
  for (int dimension = cube_.dimensions() - 1; dimension >= 0; --dimension) {
    across(
        schedule, dimension,
        {.sent = half_of(blocks, dimension, true), .received = half_of(blocks, dimension, false)});
  }
}

Range SchedulePlanner::half_of(const Partition& blocks, int dimension, bool is_kept) const {
  const int count = cube_.corners() >> (dimension + 1);
  const int kept = cube_.block_of(cube_.corner_of(rank_)) / count * count;
  return blocks.parts(is_kept ? kept : kept ^ count, count);
}

Hop::Arrival SchedulePlanner::reduction_at(int dimension) const {
  return dimension + 1 == cube_.dimensions() ? Hop::Arrival::kIsReducedLast
                                             : Hop::Arrival::kIsReduced;
}

// The extra in our pair of ranks, or this rank if it has no pair.
int SchedulePlanner::extra() const {
  return cube_.is_extra(rank_) ? rank_ : cube_.companion(rank_).value_or(rank_);
}

}  // namespace hvd
