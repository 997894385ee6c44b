// The algorithms between hosts, as schedules of what a rank sends and receives. They do no I/O.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backends/interface/spans.h"
#include "backends/reduce/reduce.h"

namespace hvd {

// Arranges the ranks so that every collective takes a logarithmic number of steps and connections.
//
// The largest power of two of the ranks are the corners of a hypercube. Each remaining rank is an
// "extra": it is paired with a neighbouring corner, which acts for both. Sums therefore follow one
// fixed tree: a corner with its extra, then neighbouring corners, then neighbouring pairs, and so
// on.
class Hypercube {
 public:
  // In odd turns a corner and its extra swap roles, so that they share the traffic.
  explicit Hypercube(int size, std::size_t turn = 0);

  int corners() const { return 1 << dimensions_; }
  int dimensions() const { return dimensions_; }
  bool has_extras() const { return extras_ > 0; }

  bool is_extra(int rank) const { return rank < 2 * extras_ && rank % 2 != swap_; }
  // For an extra, the corner that it is paired with.
  int corner_of(int rank) const { return rank < 2 * extras_ ? rank / 2 : rank - extras_; }
  int rank_at(int corner) const { return corner < extras_ ? 2 * corner + swap_ : corner + extras_; }
  // The extra of a corner, or the corner of an extra, if there is one.
  std::optional<int> companion(int rank) const;
  int partner(int rank, int dimension) const { return rank_at(corner_of(rank) ^ (1 << dimension)); }
  // Every rank that `rank` exchanges with, ascending.
  std::vector<int> neighbours(int rank) const;
  static std::vector<int> neighbours_in_any_turn(int size, int rank);

  // Recursive halving starts between neighbouring corners, so each corner ends up with the block
  // whose number is its own with the bits reversed. The mapping is its own inverse.
  int block_of(int corner) const;

 private:
  int dimensions_;
  int extras_;
  int swap_;
};

// One step with one peer. The ranges lie in a chunk of bytes, and may be empty.
struct Hop {
  enum class Arrival : std::uint8_t { kReplaces, kIsReduced, kIsReducedLast };

  bool is_empty() const { return sent.size == 0 && received.size == 0; }
  // Reduces the received data with ours. Only the last reduction applies the scale factors.
  void reduce_into(std::span<std::byte> result, const std::byte* own, const std::byte* theirs,
                   int rank, const Reduction& reduction) const;

  int peer = 0;
  Range sent;
  Range received;
  Arrival arrival = Arrival::kReplaces;
};

// A schedule has the same number of hops on every rank and for every chunk. Matching hops have the
// same index.
using Schedule = std::vector<Hop>;

// The position of each rank's piece in a chunk, such that every corner's ranks form one block.
struct Arrangement {
  Arrangement(const Hypercube& cube, const Partition& parts);

  Partition blocks;
  std::vector<Range> of_rank;
  std::vector<int> ranks;  // In the order of their pieces.
};

class SchedulePlanner {
 public:
  // Ranks swap roles from chunk to chunk, which spreads the traffic evenly.
  SchedulePlanner(int size, int rank, std::size_t chunk)
      : cube_(size, chunk), rank_(rank), chunk_(chunk) {}

  // Whether an allreduce of this size is faster with fewer steps and more bytes.
  static bool prefers_doubling(int size, std::size_t bytes, std::size_t bytes_per_latency);

  // Both sum by the same tree. Doubling takes half the steps, and halving sends the fewest bytes.
  Schedule allreduce_by_doubling(std::size_t bytes) const;
  Schedule allreduce_by_halving(std::size_t bytes) const;

  // The schedule of a negotiation round. Its ranges only say whether a message is sent.
  Schedule round() const { return allreduce_by_doubling(1); }
  Schedule reducescatter(const Arrangement& places) const;
  Schedule allgather(const Arrangement& places) const;
  Schedule broadcast(std::size_t bytes, int root) const;

 private:
  void from_extra(Schedule& schedule, Range range, Hop::Arrival arrival) const;
  void to_extra(Schedule& schedule, Range range) const;
  // Adds `hop` for a corner, and an empty hop for an extra.
  void across(Schedule& schedule, int dimension, Hop hop) const;
  void halve(Schedule& schedule, const Partition& blocks) const;
  void double_up(Schedule& schedule, const Partition& blocks) const;
  // The half of our corner's blocks that it keeps at that dimension, or the half that it gives
  // away.
  Range half_of(const Partition& blocks, int dimension, bool is_kept) const;
  Hop::Arrival reduction_at(int dimension) const;
  int extra() const;

  Hypercube cube_;
  int rank_;
  std::size_t chunk_;
};

}  // namespace hvd
