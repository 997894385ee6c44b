#include "backends/gloo/pairwise.h"

#include <algorithm>
#include <utility>

namespace hvd {

Pairwise::Pairwise(Mesh& mesh, const std::vector<int>& nearby, std::size_t chunk_bytes)
    : mesh_(&mesh), is_nearby_(mesh.group().size()), chunk_bytes_(chunk_bytes) {
  for (const int member : nearby) is_nearby_[member] = true;
}

bool Pairwise::connect() {
  if (std::exchange(is_connected_, true)) return false;
  std::vector<int> peers;
  for (int peer = 0; peer < mesh_->group().size(); ++peer) {
    if (!is_nearby_[peer]) peers.push_back(peer);
  }
  mesh_->connect(peers, nullptr);
  return true;
}

void Pairwise::exchange(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                        const Partition& received) {
  const int rank = mesh_->group().rank;
  const int size = mesh_->group().size();
  for (int distance = 1; distance < size; ++distance) {
    const int to = (rank + distance) % size;
    const int from = (rank + size - distance) % size;
    const Range given = is_nearby_[to] ? Range{} : sent.part(to);
    const Range taken = is_nearby_[from] ? Range{} : received.part(from);
    const std::size_t passes = count_passes(std::max(given.size, taken.size), chunk_bytes_);
    for (std::size_t pass = 0; pass < passes; ++pass) {
      const Range outgoing = window(given, pass, chunk_bytes_);
      const Range incoming = window(taken, pass, chunk_bytes_);
      const std::byte* bytes = input.contiguous(outgoing);
      if (bytes == nullptr) {
        pack(input, outgoing, borrow(outbox_, outgoing.size).data());
        bytes = outbox_.data();
      }
      std::byte* room = output.contiguous(incoming);
      if (room == nullptr) room = borrow(inbox_, incoming.size).data();
      mesh_->exchange(to, {bytes, outgoing.size}, from, {room, incoming.size});
      unpack(room, output, incoming);
    }
  }
}

}  // namespace hvd
