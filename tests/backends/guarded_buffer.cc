#include "guarded_buffer.h"

#include <algorithm>
#include <random>

#include "support/local_job.h"

namespace hvd::testing {
namespace {

constexpr std::byte kGuard{0xa5};
constexpr std::size_t kGuardBytes = 64;  // The widest vector.

}  // namespace

GuardedBuffer::GuardedBuffer(std::span<const std::byte> content, Layout layout, std::size_t width,
                             int seed) {
  std::minstd_rand dice(seed + 1);
  const std::size_t gap = kGuardBytes + (layout == Layout::kAligned ? 0 : 1);
  const std::size_t most_elements = content.size() / width / 3 + 2;
  std::size_t end = 0;
  for (std::size_t left = content.size(); left > 0; left -= pieces_.back().size) {
    // Among the scattered pieces are empty ones and single elements.
    const std::size_t elements = dice() % 3 == 0 ? dice() % 2 : dice() % most_elements;
    const std::size_t size = layout == Layout::kScattered ? std::min(left, elements * width) : left;
    pieces_.push_back({end + gap, size});
    end += gap + size;
  }
  memory_.assign(end + kGuardBytes, kGuard);
  for (const Range piece : pieces_) {
    std::copy_n(content.data(), piece.size, memory_.data() + piece.offset);
    content = content.subspan(piece.size);
  }
}

InputSpans GuardedBuffer::input() const {
  InputSpans spans;
  for (const Range piece : pieces_) spans.add(memory_.data() + piece.offset, piece.size);
  return spans;
}

OutputSpans GuardedBuffer::output() {
  OutputSpans spans;
  for (const Range piece : pieces_) spans.add(memory_.data() + piece.offset, piece.size);
  return spans;
}

Bytes GuardedBuffer::content() const {
  const auto expect_guards = [](const std::byte* from, const std::byte* to) {
    expect(std::count(from, to, kGuard) == to - from, "a byte outside the tensor was written");
  };
  Bytes content;
  const std::byte* end = memory_.data();
  for (const Range piece : pieces_) {
    const std::byte* start = memory_.data() + piece.offset;
    expect_guards(end, start);
    end = start + piece.size;
    content.insert(content.end(), start, end);
  }
  expect_guards(end, memory_.data() + memory_.size());
  return content;
}

}  // namespace hvd::testing
