// The transfers of an alltoall, each directly between two members.
#pragma once

#include <cstddef>
#include <vector>

#include "backends/gloo/mesh.h"
#include "backends/partition.h"

namespace hvd {

class Pairwise {
 public:
  // Its exchanges do not overlap, so each must be long against a round trip.
  static constexpr std::size_t kChunksAtOnce = 4;

  // The parts for and from `nearby` members, ourselves among them, are left to the caller.
  Pairwise(Mesh& mesh, const std::vector<int>& nearby, std::size_t chunk_bytes);

  // Only alltoall needs every pair, so only its users pay for them. True the first time.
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

}  // namespace hvd
