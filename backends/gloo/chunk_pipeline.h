// Pipelines the chunks of a transfer: each follows its schedule one hop behind the previous chunk.
//
// So all of a rank's links are busy at once, and none waits for a sum or for a round trip.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "backends/gloo/mesh.h"
#include "backends/gloo/schedule.h"
#include "backends/reduce/reduce.h"

namespace hvd {

struct Chunk {
  std::size_t index = 0;
  std::span<std::byte> bytes;
  Schedule schedule;
  std::vector<std::byte> buffer;  // Holds `bytes` if they cannot be in the output itself.
};

class ChunkPipeline {
 public:
  using Handler = std::function<void(Chunk&)>;

  explicit ChunkPipeline(Mesh& mesh) : mesh_(&mesh) {}

  // `load` gives a chunk its bytes and its schedule, and `unload` takes the result. This applies no
  // prescale factor.
  void run(std::size_t chunks, const Handler& load, const Handler& unload,
           const Reduction& reduction = {});

 private:
  // The transfers come last, so that they are destroyed before the memory that they use.
  struct InFlight {
    Chunk chunk;
    std::vector<std::byte> operands;  // The data that arrives to be reduced, for all hops.
    std::size_t operands_used = 0;
    std::vector<Transfer> incoming;  // By hop.
    Transfer outgoing;
  };

  void open(InFlight& in_flight, std::size_t index, const Handler& load);
  void begin_hop(InFlight& in_flight, std::size_t index);
  void end_hop(InFlight& in_flight, std::size_t index, const Reduction& reduction);

  Mesh* mesh_;
  std::deque<InFlight> in_flight_;
};

}  // namespace hvd
