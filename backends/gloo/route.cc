#include "backends/gloo/route.h"

#include <algorithm>
#include <array>
#include <utility>

namespace hvd {

void Hop::reduce_into(std::span<std::byte> own, const std::byte* theirs, int rank,
                      const Reduction& reduction) const {
  // The lower rank's operand comes first on both sides, which matters for NaN and signed zeros.
  std::array<const std::byte*, 2> both{own.data(), theirs};
  if (peer < rank) std::swap(both[0], both[1]);
  reduce(own.data(), both, own.size(),
         arrival == Arrival::kIsReducedLast ? reduction.without_prescale()
                                            : reduction.without_scaling());
}

Arrangement::Arrangement(const Hypercube& cube, const std::vector<std::size_t>& size_of_rank)
    : of_rank(size_of_rank.size()) {
  std::size_t offset = 0;
  for (int block = 0; block < cube.corners(); ++block) {
    const int host = cube.rank_at(cube.block_of(block));
    const int other = cube.companion(host).value_or(host);
    for (int rank = std::min(host, other); rank <= std::max(host, other); ++rank) {
      of_rank[rank] = {offset, size_of_rank[rank]};
      offset += size_of_rank[rank];
    }
    blocks.add(offset - blocks.total());
  }
}

// Doubling saves one step in each dimension, but sends and sums all the data in each. Halving sends
// the data less than twice and sums it less than once in total. Summing a byte takes about a
// quarter as long as sending it.
bool RoutePlanner::is_bound_by_latency(int size, std::size_t bytes, std::size_t bytes_per_latency) {
  const Hypercube cube(size);
  const double others = 1 - 1.0 / cube.corners();
  const double further_copies = (cube.dimensions() - 2 * others) + (cube.dimensions() - others) / 4;
  return further_copies * static_cast<double>(bytes) <=
         static_cast<double>(cube.dimensions() * bytes_per_latency);
}

Route RoutePlanner::allreduce_by_doubling(std::size_t bytes) const {
  const Range all{0, bytes};
  Route route;
  from_guest(route, all, Hop::Arrival::kIsReduced);
  for (int dimension = 0; dimension < cube_.dimensions(); ++dimension) {
    across(route, dimension, {.sent = all, .received = all, .arrival = reduction_at(dimension)});
  }
  to_guest(route, all);
  return route;
}

Route RoutePlanner::allreduce_by_halving(std::size_t bytes) const {
  const Partition blocks = Partition::even(bytes, cube_.corners());
  Route route;
  from_guest(route, {0, bytes}, Hop::Arrival::kIsReduced);
  halve(route, blocks);
  double_up(route, blocks);
  to_guest(route, {0, bytes});
  return route;
}

Route RoutePlanner::reducescatter(const Arrangement& places) const {
  Route route;
  from_guest(route, {0, places.blocks.total()}, Hop::Arrival::kIsReduced);
  halve(route, places.blocks);
  to_guest(route, places.of_rank[guest()]);
  return route;
}

Route RoutePlanner::allgather(const Arrangement& places) const {
  Route route;
  from_guest(route, places.of_rank[guest()], Hop::Arrival::kReplaces);
  double_up(route, places.blocks);
  to_guest(route, {0, places.blocks.total()});
  return route;
}

// The root gives each chunk to one neighbour. That one spreads it over its half of the cube by a
// binomial tree, and the half then passes it across. With the dimensions taken in turn, every rank
// sends each byte once on average (Johnsson and Ho's edge-disjoint trees).
Route RoutePlanner::broadcast(std::size_t bytes, int root) const {
  const int dimensions = cube_.dimensions();
  const int distance = cube_.corner_of(rank_) ^ cube_.corner_of(root);
  const bool comes_from_our_guest = distance == 0 && cube_.is_guest(root);
  const auto all_if = [bytes](bool condition) { return Range{0, condition ? bytes : 0}; };
  Route route;
  from_guest(route, all_if(comes_from_our_guest), Hop::Arrival::kReplaces);
  if (dimensions == 0) return route;

  const auto first = static_cast<int>(chunk_ / 2 % dimensions);
  const int half = 1 << first;
  across(route, first, {.sent = all_if(distance == 0), .received = all_if(distance == half)});
  int reached = half;
  for (int step = 1; step < dimensions; ++step) {
    const int dimension = (first + step) % dimensions;
    const auto has_it = [&](int corner) {
      return (corner & half) != 0 && (corner & ~reached) == 0;
    };
    across(route, dimension,
           {.sent = all_if(has_it(distance)),
            .received = all_if(has_it(distance ^ (1 << dimension)))});
    reached |= 1 << dimension;
  }
  const bool is_beside_root = (distance & ~half) == 0;
  across(route, first,
         {.sent = all_if(!is_beside_root && (distance & half) != 0),
          .received = all_if(!is_beside_root && (distance & half) == 0)});
  to_guest(route, all_if(!comes_from_our_guest));
  return route;
}

void RoutePlanner::from_guest(Route& route, Range range, Hop::Arrival arrival) const {
  if (!cube_.has_guests()) return;
  Hop& hop = route.emplace_back(Hop{.arrival = arrival});
  if (const auto companion = cube_.companion(rank_)) {
    hop.peer = *companion;
    (cube_.is_guest(rank_) ? hop.sent : hop.received) = range;
  }
}

void RoutePlanner::to_guest(Route& route, Range range) const {
  from_guest(route, range, Hop::Arrival::kReplaces);
  if (cube_.has_guests()) std::swap(route.back().sent, route.back().received);
}

void RoutePlanner::across(Route& route, int dimension, Hop hop) const {
  hop.peer = cube_.partner(rank_, dimension);
  route.push_back(cube_.is_guest(rank_) ? Hop() : hop);
}

void RoutePlanner::halve(Route& route, const Partition& blocks) const {
  for (int dimension = 0; dimension < cube_.dimensions(); ++dimension) {
    across(route, dimension,
           {.sent = half_of(blocks, dimension, false),
            .received = half_of(blocks, dimension, true),
            .arrival = reduction_at(dimension)});
  }
}

void RoutePlanner::double_up(Route& route, const Partition& blocks) const {
  for (int dimension = cube_.dimensions() - 1; dimension >= 0; --dimension) {
    across(
        route, dimension,
        {.sent = half_of(blocks, dimension, true), .received = half_of(blocks, dimension, false)});
  }
}

Range RoutePlanner::half_of(const Partition& blocks, int dimension, bool is_kept) const {
  const int count = cube_.corners() >> (dimension + 1);
  const int kept = cube_.block_of(cube_.corner_of(rank_)) / count * count;
  return blocks.parts(is_kept ? kept : kept ^ count, count);
}

Hop::Arrival RoutePlanner::reduction_at(int dimension) const {
  return dimension + 1 == cube_.dimensions() ? Hop::Arrival::kIsReducedLast
                                             : Hop::Arrival::kIsReduced;
}

// The extra in our pair of ranks, or this rank if it has no pair.
int RoutePlanner::guest() const {
  return cube_.is_guest(rank_) ? rank_ : cube_.companion(rank_).value_or(rank_);
}

}  // namespace hvd
