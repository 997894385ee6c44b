#include "backends/shm/copies.h"

#include <algorithm>
#include <cstring>

namespace hvd {
namespace {

// Covers the latency of memory. Anything from half to twice as much measures the same.
constexpr std::size_t kLookAhead = 4096;

// Constant data is prefetched for reading, and other data for writing.
void prefetch(const std::byte* line) { __builtin_prefetch(line); }

void prefetch(std::byte* line) {  // NOLINT(readability-non-const-parameter)
#if defined(__x86_64__)
  // The builtin would need a compiler flag. Processors without the instruction ignore it.
  asm volatile("prefetchw %0" : : "m"(*line));
#else
  __builtin_prefetch(line, 1);
#endif
}

template <typename... Streams>
void fetch_start(std::size_t length, Streams*... streams) {
  for (std::size_t next = 0; next < std::min(length, kLookAhead); next += kCacheLine) {
    (prefetch(streams + next), ...);
  }
}

// Calls move(offset, size) for the first `bytes` of the streams. It never fetches past their
// `length`, where another rank may be writing.
template <typename Move, typename... Streams>
void move_fetching_ahead(std::size_t bytes, std::size_t length, Move move, Streams*... streams) {
  std::size_t done = 0;
  for (; done < bytes && done + kLookAhead < length; done += kCacheLine) {
    (prefetch(streams + done + kLookAhead), ...);
    move(done, kCacheLine);
  }
  if (done < bytes) move(done, bytes - done);
}

template <typename Move, typename... Streams>
void for_each_line(std::size_t bytes, Move move, Streams*... streams) {
  fetch_start(bytes, streams...);
  move_fetching_ahead(bytes, bytes, move, streams...);
}

auto copier(std::byte* to, const std::byte* from) {
  return [=](std::size_t at, std::size_t size) { std::memcpy(to + at, from + at, size); };
}

void copy_lines(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (to != from) for_each_line(bytes, copier(to, from), to, from);
}

// Calls visit(from, to, part) wherever `range` of the input and the output from `offset` on are
// both contiguous. Offsets count from the start of the range.
template <typename Visit>
void for_each_pair(const InputSpans& input, Range range, const OutputSpans& output,
                   std::size_t offset, Visit visit) {
  input.for_each(range, [&](const std::byte* from, Range piece) {
    output.for_each({offset + piece.offset, piece.size}, [&](std::byte* to, Range part) {
      visit(from + part.offset, to, Range{piece.offset + part.offset, part.size});
    });
  });
}

}  // namespace

void swap_with_slot(std::byte* slot, const OutputSpans& output, Range taken,
                    const InputSpans& input, Range given) {
  const std::size_t both = std::min(taken.size, given.size);
  for_each_pair(input, {given.offset, both}, output, taken.offset,
                [&](const std::byte* from, std::byte* to, Range part) {
                  std::byte* place = slot + part.offset;
                  const auto move = [=](std::size_t at, std::size_t size) {
                    std::memcpy(to + at, place + at, size);
                    std::memcpy(place + at, from + at, size);
                  };
                  for_each_line(part.size, move, place, from, to);
                });
  if (taken.size > both) take(slot + both, output, {taken.offset + both, taken.size - both});
  if (given.size > both) give(input, {given.offset + both, given.size - both}, slot + both);
}

void give(const InputSpans& input, Range range, std::byte* slot) {
  input.for_each(range, [&](const std::byte* from, Range part) {
    copy_lines(slot + part.offset, from, part.size);
  });
}

void take(const std::byte* slot, const OutputSpans& output, Range range) {
  output.for_each(
      range, [&](std::byte* to, Range part) { copy_lines(to, slot + part.offset, part.size); });
}

void keep(const InputSpans& input, Range range, const OutputSpans& output, std::size_t offset) {
  for_each_pair(input, range, output, offset, [](const std::byte* from, std::byte* to, Range part) {
    copy_lines(to, from, part.size);
  });
}

void give_and_keep(const InputSpans& input, Range range, std::byte* slot, const OutputSpans& output,
                   std::size_t offset) {
  for_each_pair(input, range, output, offset,
                [&](const std::byte* from, std::byte* to, Range part) {
                  std::byte* place = slot + part.offset;
                  if (to == from) return copy_lines(place, from, part.size);
                  const auto move = [=](std::size_t at, std::size_t size) {
                    std::memcpy(place + at, from + at, size);
                    std::memcpy(to + at, from + at, size);
                  };
                  for_each_line(part.size, move, place, from, to);
                });
}

// Each block is reduced within the L1 cache. While it is copied back, the next one is prefetched.
void reduce_to_all(int own_rank, std::span<const std::byte*> sources,
                   std::span<std::byte* const> targets, std::size_t bytes,
                   const Reduction& reduction) {
  for (std::byte* target : targets) fetch_start(bytes, target);
  if (sources[own_rank] != targets[own_rank]) fetch_start(bytes, sources[own_rank]);
  for (std::size_t start = 0; start < bytes; start += kLookAhead) {
    const std::size_t left = bytes - start;
    const std::size_t size = std::min(left, kLookAhead);
    std::byte* sum = targets[own_rank] + start;
    reduce(sum, sources, size, reduction);
    for (std::size_t distance = 1; distance < targets.size(); ++distance) {
      const std::size_t peer = own_rank + distance;
      std::byte* place = targets[peer < targets.size() ? peer : peer - targets.size()] + start;
      if (distance == 1) {
        move_fetching_ahead(size, left, copier(place, sum), place, sources[own_rank], sum);
      } else {
        move_fetching_ahead(size, left, copier(place, sum), place);
      }
    }
    for (const std::byte*& source : sources) source += size;
  }
}

void ReduceAndReturn::operator()(const InputSpans& input, const OutputSpans& output, Range range,
                                 std::span<std::byte* const> slots, const Reduction& reduction) {
  const auto reduce_piece = [&](const std::byte* own, std::byte* result, Range piece) {
    for (int rank = 0; rank < std::ssize(slots); ++rank) {
      targets_[rank] = rank == rank_ ? result : slots[rank] + piece.offset;
      sources_[rank] = rank == rank_ ? own : targets_[rank];
    }
    reduce_to_all(rank_, sources_, targets_, piece.size, reduction);
  };
  for_each_pair(input, range, output, range.offset, reduce_piece);
}

}  // namespace hvd
