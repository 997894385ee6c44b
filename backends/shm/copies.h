// Copies between tensors and shared-memory slots, at the speed of the caches.
//
// A core runs far ahead of its loads but not of its stores, and hardware prefetching stops at each
// page and never requests ownership. So these loops prefetch every cache line themselves.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backends/interface/spans.h"
#include "backends/reduce/reduce.h"

namespace hvd {

// Copies the slot to the range `taken` of the output, and then overwrites the slot with the range
// `given` of the input. A cache line that is read and written in one visit moves between cores half
// as often. Either range may be empty.
void swap_with_slot(std::byte* slot, const OutputSpans& output, Range taken,
                    const InputSpans& input, Range given);

void give(const InputSpans& input, Range range, std::byte* slot);
void take(const std::byte* slot, const OutputSpans& output, Range range);
// Copies `range` of the input to `offset` in the output, unless it is there already.
void keep(const InputSpans& input, Range range, const OutputSpans& output, std::size_t offset);
// Does both give() and keep(), and reads the input only once.
void give_and_keep(const InputSpans& input, Range range, std::byte* slot, const OutputSpans& output,
                   std::size_t offset);

// Reduces a rank's own bytes with those in its peers' slots, and leaves the result in all of them.
class ReduceAndReturn {
 public:
  ReduceAndReturn(int rank, const std::vector<int>& peers)
      : rank_(rank), peers_(peers), sources_(peers.size() + 1) {}

  // `slots` has an entry for each rank, of which ours is ignored.
  void operator()(const InputSpans& input, const OutputSpans& output, Range range,
                  std::span<std::byte* const> slots, const Reduction& reduction);

 private:
  int rank_;
  std::vector<int> peers_;
  std::vector<const std::byte*> sources_;
};

}  // namespace hvd
