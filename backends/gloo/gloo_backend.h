// Collectives over TCP, built on Gloo's point-to-point sends and receives.
//
// Gloo's own ring sums in an order that depends on an element's position, takes a linear number of
// steps, and needs every pair of ranks connected. So we use the hypercube algorithms of schedule.h.
#pragma once

#include <cstddef>
#include <vector>

#include "backends/gloo/chunk_pipeline.h"
#include "backends/gloo/gloo_rounds.h"
#include "backends/gloo/mesh.h"
#include "backends/gloo/schedule.h"
#include "backends/interface/backend.h"
#include "backends/interface/group.h"
#include "backends/interface/spans.h"

namespace hvd {

// The transfers of an alltoall, each directly between two members.
class Pairwise {
 public:
  // Exchanges do not overlap, so each must be large compared with a round trip.
  static constexpr std::size_t kChunksAtOnce = 4;

  // The caller handles the parts for and from the `nearby` members, which include this rank.
  Pairwise(Mesh& mesh, const std::vector<int>& nearby, std::size_t chunk_bytes);

  // Connects all pairs, which only alltoall needs. Returns true the first time.
  bool connect();

  void exchange(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                const Partition& received);

 private:
  Mesh* mesh_;
  std::vector<bool> is_nearby_;
  std::size_t chunk_bytes_;
  bool is_connected_ = false;
  std::vector<std::byte> outbox_;
  std::vector<std::byte> inbox_;
};

class GlooBackend final : public Backend {
 public:
  // A chunk stays in the cache, and takes a millisecond on a 10 Gbit/s link.
  static constexpr std::size_t kChunkBytes = std::size_t{1} << 20;

  // Blocks until every member is connected.
  GlooBackend(const Group& group, MergeMessages merge, const InterruptCheck& check,
              std::size_t chunk_bytes = kChunkBytes);

  Traits traits() const override { return {.name = "Gloo", .max_payload = kMaxInlinePayload}; }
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
  std::size_t stride_for(std::size_t bytes) const;
  std::size_t stride_per_rank(const Partition& parts) const;
  Arrangement arrange(const Partition& parts, std::size_t pass) const;
  SchedulePlanner planner_for(const Chunk& chunk) const { return {size_, rank_, chunk.index}; }
  void scale_beforehand(const Chunk& chunk, const Reduction& reduction) const;

  int rank_;
  int size_;
  std::size_t chunk_bytes_;
  Mesh mesh_;
  GlooRounds rounds_;
  Pairwise pairwise_;
  ChunkPipeline pipeline_;
};

}  // namespace hvd
