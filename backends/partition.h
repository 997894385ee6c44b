// Cuts a range of bytes into consecutive parts, usually one for each rank.
#pragma once

#include <cstddef>
#include <vector>

#include "backends/spans.h"

namespace hvd {

// This is also a multiple of every element size, so a cut at a cache line never splits an element.
inline constexpr std::size_t kCacheLine = 64;

constexpr std::size_t whole_lines(std::size_t bytes) { return bytes / kCacheLine * kCacheLine; }

// A transfer that does not fit its buffer takes several passes of `stride` bytes. This returns the
// part of `range` that pass number `pass` covers, which is empty past the end.
Range window(Range range, std::size_t pass, std::size_t stride);
std::size_t count_passes(std::size_t bytes, std::size_t stride);

class Partition {
 public:
  // Near-equal parts, cut at cache lines.
  static Partition even(std::size_t total, int parts);

  void add(std::size_t size) { bounds_.push_back(total() + size); }

  int count() const { return static_cast<int>(bounds_.size()) - 1; }
  std::size_t total() const { return bounds_.back(); }
  Range part(int index) const { return parts(index, 1); }
  Range parts(int first, int count) const {
    return {bounds_[first], bounds_[first + count] - bounds_[first]};
  }
  std::size_t largest() const;

 private:
  std::vector<std::size_t> bounds_{0};
};

}  // namespace hvd
