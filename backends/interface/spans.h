// Presents scattered tensors as one sequence of bytes, so that a fused batch needs no fusion
// buffer.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

namespace hvd {

struct Range {
  std::size_t offset = 0;
  std::size_t size = 0;

  bool operator==(const Range&) const = default;
};

Range overlap(Range a, Range b);
// The overlap of `range` with `part`, counted from the start of `part`.
Range within(Range part, Range range);

template <typename Byte>
class Spans {
 public:
  Spans() = default;
  Spans(Byte* data, std::size_t size) { add(data, size); }
  template <typename Other>
  Spans(const Spans<Other>& other, Range range) {
    add(other, range);
  }

  void add(Byte* data, std::size_t size) {
    if (size > 0) pieces_.push_back({data, this->size() + size, size});
  }
  // Adds a range of other spans, which may be writable where these are not.
  template <typename Other>
  void add(const Spans<Other>& other, Range range) {
    other.for_each(range, [this](Other* data, Range part) { add(data, part.size); });
  }
  void clear() { pieces_.clear(); }
  std::size_t size() const { return pieces_.empty() ? 0 : pieces_.back().end; }

  // Calls visit(data, part) for each contiguous part of `range`. Offsets count from its start.
  template <typename Visit>
  void for_each(Range range, Visit visit) const {
    auto piece = find(range.offset);
    for (std::size_t done = 0; done < range.size; ++piece) {
      const std::size_t left_in_piece = piece->end - (range.offset + done);
      const std::size_t size = std::min(left_in_piece, range.size - done);
      visit(piece->data + (piece->size - left_in_piece), Range{done, size});
      done += size;
    }
  }

  // As much of the start of `range` as is contiguous. The range must not be empty.
  std::span<Byte> first_piece(Range range) const {
    const auto piece = find(range.offset);
    const std::size_t left_in_piece = piece->end - range.offset;
    return {piece->data + (piece->size - left_in_piece), std::min(left_in_piece, range.size)};
  }

  // Null unless `range` is not empty and lies within one piece.
  Byte* contiguous(Range range) const {
    if (range.size == 0) return nullptr;
    const std::span<Byte> piece = first_piece(range);
    return piece.size() == range.size ? piece.data() : nullptr;
  }

 private:
  struct Piece {
    Byte* data;
    std::size_t end;
    std::size_t size;
  };

  auto find(std::size_t offset) const {
    return std::partition_point(pieces_.begin(), pieces_.end(),
                                [&](const Piece& piece) { return piece.end <= offset; });
  }

  std::vector<Piece> pieces_;
};

using InputSpans = Spans<const std::byte>;
using OutputSpans = Spans<std::byte>;

// All three skip bytes that are already in place.
void pack(const InputSpans& input, Range range, std::byte* to);
void unpack(const std::byte* from, const OutputSpans& output, Range range);
void copy(const InputSpans& input, Range range, const OutputSpans& output, std::size_t offset);

// Returns the first `size` bytes of `buffer`, which it grows if needed and never shrinks.
std::span<std::byte> borrow(std::vector<std::byte>& buffer, std::size_t size);

// Cuts a range of bytes into consecutive parts, usually one for each rank.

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
