// The transfers of an alltoall, each directly between two members.
#pragma once

#include <cstddef>
#include <vector>

#include "backends/gloo/mesh.h"
#include "backends/partition.h"

namespace hvd {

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

}  // namespace hvd
