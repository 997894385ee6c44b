// Collectives over TCP. Gloo carries the negotiation rounds, and the links carry the data.
//
// Gloo's own ring sums in an order that depends on an element's position, takes a linear number of
// steps, and needs every pair of ranks connected. So we use the hypercube algorithms of schedule.h.
#pragma once

#include <cstddef>
#include <vector>

#include "backends/interface/backend.h"
#include "backends/interface/group.h"
#include "backends/interface/spans.h"
#include "backends/tcp/chunk_pipeline.h"
#include "backends/tcp/gloo_rounds.h"
#include "backends/tcp/mesh.h"

namespace hvd {

// The transfers of an alltoall, each directly between two members, and all at once.
class Pairwise {
 public:
  // The caller handles the parts for and from the `nearby` members, which include this rank. Both
  // ends of a link must give the same number of `streams`.
  Pairwise(Mesh& mesh, const std::vector<int>& nearby, std::size_t streams);

  // Connects all pairs, the first time. Only an alltoall needs that.
  void connect();
  void exchange(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                const Partition& received);

 private:
  Mesh* mesh_;
  std::vector<int> peers_;
  std::size_t streams_;
  std::uint64_t exchanges_ = 0;
};

class TcpBackend final : public Backend {
 public:
  // A chunk stays in the cache, and takes a millisecond on a 10 Gbit/s link.
  static constexpr std::size_t kChunkBytes = std::size_t{1} << 20;

  // Blocks until every member is connected. `rails` is the number of such backends that share each
  // host's streams.
  TcpBackend(const Group& group, MergeMessages merge, const InterruptCheck& check,
             std::size_t chunk_bytes = kChunkBytes, int rails = 1);

  Traits traits() const override { return {.name = "TCP", .max_payload = kMaxInlinePayload}; }
  Rounds& rounds() override { return rounds_; }

  void allreduce(const InputSpans& input, const OutputSpans& output,
                 const Reduction& reduction) override;
  void reducescatter(const InputSpans& input, const Partition& parts, const OutputSpans& output,
                     const Reduction& reduction) override;
  void allgather(const InputSpans& input, const OutputSpans& output,
                 const Partition& parts) override;
  void broadcast(const InputSpans& input, const OutputSpans& output, int root) override;
  void alltoall(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                const Partition& received) override;

  // For a caller that cuts the chunks itself.
  void run(const ChunkedCollective& collective) { pipeline_.run(collective); }
  Mesh& mesh() { return mesh_; }

  void allow_spinning(bool allowed) override { mesh_.allow_spinning(allowed && has_own_core_); }
  void abort(const Error& cause) override { mesh_.abort(cause); }

 private:
  std::size_t chunk_bytes_;
  bool has_own_core_;
  Mesh mesh_;
  GlooRounds rounds_;
  Pairwise pairwise_;
  ChunkPipeline pipeline_;
};

// How much of each of `parts` equal parts goes into one chunk, if the largest has `bytes`.
std::size_t stride_for(std::size_t bytes, std::size_t parts, std::size_t chunk_bytes);

}  // namespace hvd
