// The algorithms between hosts, as lists of what a rank sends and receives. They do no I/O.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/gloo/hypercube.h"
#include "backends/partition.h"
#include "backends/reduce/reduce.h"

namespace hvd {

// One step with one peer. The ranges lie in a chunk of bytes, and may be empty.
struct Hop {
  enum class Arrival : std::uint8_t { kReplaces, kIsReduced, kIsReducedLast };

  // For an arrival that is reduced. Only the last of them scales.
  void reduce_into(std::span<std::byte> own, const std::byte* theirs, int rank,
                   const Reduction& reduction) const;

  int peer = 0;
  Range sent;
  Range received;
  Arrival arrival = Arrival::kReplaces;
};

// It has as many hops on every rank and for every chunk, and matching hops have the same index.
using Route = std::vector<Hop>;

// Where a chunk keeps each rank's piece, so that every corner's ranks form one block.
struct Arrangement {
  Arrangement(const Hypercube& cube, const std::vector<std::size_t>& size_of_rank);

  Partition blocks;
  std::vector<Range> of_rank;
};

class RoutePlanner {
 public:
  // Ranks take turns from chunk to chunk, which spreads the traffic evenly.
  RoutePlanner(int size, int rank, std::size_t chunk)
      : cube_(size, chunk), rank_(rank), chunk_(chunk) {}

  // Whether fewer steps are worth more bytes, for an allreduce of this size.
  static bool is_bound_by_latency(int size, std::size_t bytes, std::size_t bytes_per_latency);

  // Both sum by the same tree. The first has half the steps, and the second the fewest bytes.
  Route allreduce_by_doubling(std::size_t bytes) const;
  Route allreduce_by_halving(std::size_t bytes) const;

  // Its ranges tell only whether a message passes.
  Route round() const { return allreduce_by_doubling(1); }
  Route reducescatter(const Arrangement& places) const;
  Route allgather(const Arrangement& places) const;
  Route broadcast(std::size_t bytes, int root) const;

 private:
  void from_guest(Route& route, Range range, Hop::Arrival arrival) const;
  void to_guest(Route& route, Range range) const;
  // Adds what `hop` says for a corner, and an empty hop for a guest.
  void across(Route& route, int dimension, Hop hop) const;
  void halve(Route& route, const Partition& blocks) const;
  void double_up(Route& route, const Partition& blocks) const;
  // Of our corner's blocks at that dimension: those that it keeps, or else the others.
  Range half_of(const Partition& blocks, int dimension, bool is_kept) const;
  Hop::Arrival reduction_at(int dimension) const;
  int guest() const;

  Hypercube cube_;
  int rank_;
  std::size_t chunk_;
};

}  // namespace hvd
