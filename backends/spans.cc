#include "backends/spans.h"

#include <cstring>

namespace hvd {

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

}  // namespace hvd
