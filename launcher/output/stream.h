// The two output streams of a process.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace hvd::launcher {

enum class Stream : std::uint8_t { kStdout, kStderr };
inline constexpr std::array kStreams{Stream::kStdout, Stream::kStderr};

constexpr std::string_view name_of(Stream stream) {
  return stream == Stream::kStdout ? "stdout" : "stderr";
}

template <typename Value>
struct PerStream {
  std::array<Value, kStreams.size()> values{};

  Value& operator[](Stream stream) { return values[static_cast<std::size_t>(stream)]; }
  const Value& operator[](Stream stream) const { return values[static_cast<std::size_t>(stream)]; }
};

}  // namespace hvd::launcher
