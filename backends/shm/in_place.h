// Reduces tensors where they lie, if every rank has allocated them from its SharedHeap.
//
// In one step the ranks tell each other where their tensors are. Each rank then reduces its own
// part, directly in the memory of all ranks, and a second step ends the operation. So no byte is
// copied, and the number of steps depends neither on the size nor on the number of ranks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "backends/interface/group.h"
#include "backends/interface/spans.h"
#include "backends/reduce/reduce.h"
#include "backends/shm/lockstep.h"
#include "backends/shm/shared_heap.h"

namespace hvd {

class InPlaceReducer {
 public:
  // `group` has a heap, and its members are the ranks of `lockstep`.
  InPlaceReducer(Lockstep& lockstep, Group group);

  // Both return the ranges of the input that they have reduced, in ascending order. These are the
  // same on all ranks, and the rest is left to the caller.
  std::vector<Range> allreduce(const InputSpans& input, const OutputSpans& output,
                               const Reduction& reduction);
  std::vector<Range> reducescatter(const InputSpans& input, const Partition& parts,
                                   const OutputSpans& output, const Reduction& reduction);

 private:
  // A contiguous range of the input, and its places in one rank's heap.
  struct Piece {
    Range range;
    std::uint64_t input = 0;
    std::uint64_t output = 0;
  };
  // The same piece on each rank.
  using Pieces = std::vector<Piece>;
  struct Offer {
    SharedHeap::File file;
    std::size_t count = 0;
  };

  // `output` is null for a reducescatter, which writes to no peer.
  template <typename Work>
  std::vector<Range> run(const InputSpans& input, const OutputSpans* output, Work work);
  Offer write_offer(const InputSpans& input, const OutputSpans* output);
  std::vector<Pieces> find_common_pieces() const;
  bool map_heaps();
  bool try_to_map(const std::vector<std::string>& socket_names,
                  const std::vector<SharedHeap::File>& files);
  Offer offer_of(int rank) const;
  void point_sources_at(const Pieces& pieces, const InputSpans& input, Range range);

  Lockstep* lockstep_;
  Group group_;
  bool is_off_ = false;                  // Some rank cannot map the heap of another.
  std::vector<SharedHeap::File> files_;  // As each rank last offered it.
  std::vector<std::unique_ptr<Mapping>> heaps_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;
};

}  // namespace hvd
