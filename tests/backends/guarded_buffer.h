// A tensor's memory in an awkward layout, between guard bytes that nobody may write.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/interface/spans.h"
#include "reference.h"

namespace hvd::testing {

enum class Layout : std::uint8_t { kAligned, kUnaligned, kScattered };
inline constexpr std::array kLayouts{Layout::kAligned, Layout::kUnaligned, Layout::kScattered};

class GuardedBuffer {
 public:
  // Scattered pieces hold whole elements of `width` bytes, and their sizes depend on `seed`.
  GuardedBuffer(std::span<const std::byte> content, Layout layout, std::size_t width, int seed);

  InputSpans input() const;
  OutputSpans output();
  // Throws if a guard has changed.
  Bytes content() const;

 private:
  Bytes memory_;
  std::vector<Range> pieces_;
};

}  // namespace hvd::testing
