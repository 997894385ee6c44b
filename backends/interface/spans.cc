#include "backends/interface/spans.h"

#include <cstring>

namespace hvd {

Range overlap(Range a, Range b) {
  const std::size_t begin = std::max(a.offset, b.offset);
  const std::size_t end = std::min(a.offset + a.size, b.offset + b.size);
  return {begin, std::max(begin, end) - begin};
}

Range within(Range part, Range range) {
  const Range common = overlap(part, range);
  return {common.offset - part.offset, common.size};
}

void pack(const InputSpans& input, Range range, std::byte* to) {
  input.for_each(range, [&](const std::byte* from, Range part) {
    if (from != to + part.offset) std::memcpy(to + part.offset, from, part.size);
  });
}

void unpack(const std::byte* from, const OutputSpans& output, Range range) {
  output.for_each(range, [&](std::byte* to, Range part) {
    if (to != from + part.offset) std::memcpy(to, from + part.offset, part.size);
  });
}

void copy(const InputSpans& input, Range range, const OutputSpans& output, std::size_t offset) {
  input.for_each(range, [&](const std::byte* from, Range part) {
    unpack(from, output, {offset + part.offset, part.size});
  });
}

std::span<std::byte> borrow(std::vector<std::byte>& buffer, std::size_t size) {
  if (buffer.size() < size) buffer.resize(size);
  return {buffer.data(), size};
}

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
