// Collectives over TCP, built on Gloo's point-to-point sends and receives.
//
// Gloo's own ring sums in an order that depends on an element's position, takes a linear number of
// steps, and needs every pair connected. These algorithms follow the Hypercube instead.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backends/backend.h"
#include "backends/gloo/gloo_rounds.h"
#include "backends/gloo/hypercube.h"
#include "backends/gloo/mesh.h"
#include "backends/gloo/pairwise.h"
#include "backends/group.h"

namespace hvd {

class GlooBackend final : public Backend {
 public:
  // Large enough to amortise a pass's round trips; a few such buffers are all that we take.
  static constexpr std::size_t kChunkBytes = std::size_t{4} << 20;

  // Blocks until every member is connected.
  GlooBackend(const Group& group, MergeMessages merge, const InterruptCheck& check,
              std::size_t chunk_bytes = kChunkBytes);

  Traits traits() const override { return {.name = "Gloo"}; }
  Rounds& rounds() override { return rounds_; }

  void allreduce(const InputSpans& input, const OutputSpans& output,
                 const Reduction& reduction) override;
  void reducescatter(const InputSpans& input, const Partition& parts, const OutputSpans& output,
                     const Reduction& reduction) override;
  // The input may be our own part of the output.
  void allgather(const InputSpans& input, const OutputSpans& output,
                 const Partition& parts) override;
  void broadcast(const InputSpans& input, const OutputSpans& output, int root) override;
  void alltoall(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                const Partition& received) override;
  void barrier() override;

  void abort(const Error& cause) override { mesh_.abort(cause); }

 private:
  using Bytes = std::span<std::byte>;

  // Where one pass keeps each rank's window, so that every corner's ranks form one block.
  struct Arrangement {
    Partition blocks;
    std::vector<Range> of_rank;
  };

  std::size_t stride_per_rank() const;
  Arrangement arrange(const Partition& parts, std::size_t pass) const;
  // The output's own memory if `range` is in one piece, else a buffer.
  Bytes workspace(const OutputSpans& output, Range range);

  // Scales our contribution and hands it to our host, or takes in our guest's.
  void enter_reduction(Bytes work, const Reduction& reduction);
  // These three are for corners only.
  void reduce_whole(Bytes work, const Reduction& reduction);
  void reduce_by_halving(Bytes work, const Partition& blocks, const Reduction& reduction);
  void gather_by_doubling(Bytes work, const Partition& blocks);
  // Sends `given` to a partner, and reduces what it sends into `kept`.
  void trade(int dimension, Bytes given, Bytes kept, const Reduction& reduction);
  void pass_to_guest(Bytes bytes);
  void spread(Bytes bytes, int root);

  int rank_;
  int size_;
  std::size_t chunk_bytes_;
  Hypercube cube_;
  Mesh mesh_;
  GlooRounds rounds_;
  Pairwise pairwise_;
  std::vector<std::byte> work_;
  std::vector<std::byte> scratch_;
};

}  // namespace hvd
