// The algorithms between hosts, as schedules of what a rank sends and receives. They do no I/O.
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

  // Reduces the received data into ours. Only the last reduction applies the scale factors.
  void reduce_into(std::span<std::byte> own, const std::byte* theirs, int rank,
                   const Reduction& reduction) const;

  int peer = 0;
  Range sent;
  Range received;
  Arrival arrival = Arrival::kReplaces;
};

// A schedule has the same number of hops on every rank and for every chunk. Matching hops have the
// same index.
using Route = std::vector<Hop>;

// The position of each rank's piece in a chunk, such that every corner's ranks form one block.
struct Arrangement {
  Arrangement(const Hypercube& cube, const std::vector<std::size_t>& size_of_rank);

  Partition blocks;
  std::vector<Range> of_rank;
};

class RoutePlanner {
 public:
  // Ranks swap roles from chunk to chunk, which spreads the traffic evenly.
  RoutePlanner(int size, int rank, std::size_t chunk)
      : cube_(size, chunk), rank_(rank), chunk_(chunk) {}

  // Whether an allreduce of this size is faster with fewer steps and more bytes.
  static bool is_bound_by_latency(int size, std::size_t bytes, std::size_t bytes_per_latency);

  // Both sum by the same tree. Doubling takes half the steps, and halving sends the fewest bytes.
  Route allreduce_by_doubling(std::size_t bytes) const;
  Route allreduce_by_halving(std::size_t bytes) const;

  // The schedule of a negotiation round. Its ranges only say whether a message is sent.
  Route round() const { return allreduce_by_doubling(1); }
  Route reducescatter(const Arrangement& places) const;
  Route allgather(const Arrangement& places) const;
  Route broadcast(std::size_t bytes, int root) const;

 private:
  void from_guest(Route& route, Range range, Hop::Arrival arrival) const;
  void to_guest(Route& route, Range range) const;
  // Adds `hop` for a corner, and an empty hop for an extra.
  void across(Route& route, int dimension, Hop hop) const;
  void halve(Route& route, const Partition& blocks) const;
  void double_up(Route& route, const Partition& blocks) const;
  // The half of our corner's blocks that it keeps at that dimension, or the half that it gives
  // away.
  Range half_of(const Partition& blocks, int dimension, bool is_kept) const;
  Hop::Arrival reduction_at(int dimension) const;
  int guest() const;

  Hypercube cube_;
  int rank_;
  std::size_t chunk_;
};

}  // namespace hvd
