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

// Reduces `bytes` of the sources, and writes the result to every target. Both have an entry for
// each rank, and a rank's target may be its source. It advances the sources' pointers.
void reduce_to_all(int own_rank, std::span<const std::byte*> sources,
                   std::span<std::byte* const> targets, std::size_t bytes,
                   const Reduction& reduction);

// Reduces a rank's own bytes with those in its peers' slots, and leaves the result in all of them.
class ReduceAndReturn {
 public:
  ReduceAndReturn(int rank, int size) : rank_(rank), sources_(size), targets_(size) {}

  // `slots` has an entry for each rank, of which ours is ignored.
  void operator()(const InputSpans& input, const OutputSpans& output, Range range,
                  std::span<std::byte* const> slots, const Reduction& reduction);

 private:
  int rank_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;
};

}  // namespace hvd
