#include "backends/partition.h"

#include <algorithm>

namespace hvd {

Range window(Range range, std::size_t pass, std::size_t stride) {
  const std::size_t done = std::min(pass * stride, range.size);
  return {range.offset + done, std::min(stride, range.size - done)};
}

std::size_t count_passes(std::size_t bytes, std::size_t stride) {
  return (bytes + stride - 1) / stride;
}

Partition Partition::even(std::size_t total, int parts) {
  const std::size_t share = count_passes(total, parts * kCacheLine) * kCacheLine;
  Partition partition;
  partition.bounds_.reserve(parts + 1);
  for (int part = 0; part < parts; ++part) partition.add(window({0, total}, part, share).size);
  return partition;
}

std::size_t Partition::largest() const {
  std::size_t largest = 0;
  for (std::size_t end = 1; end < bounds_.size(); ++end) {
    largest = std::max(largest, bounds_[end] - bounds_[end - 1]);
  }
  return largest;
}

}  // namespace hvd
