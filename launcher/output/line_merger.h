// Merges the output of many ranks into one stream of tagged lines. It does no I/O.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace hvd::launcher {

// The two output streams of a process.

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

struct Source {
  int worker = 0;
  Stream stream = Stream::kStdout;
  int rank =
      worker;  // For its tag. Several workers of an elastic job may have started as one rank.

  auto operator<=>(const Source&) const = default;
};

// A line ends at \n, \r or \r\n, and is buffered until then, so that ranks never mix within a line.
// The merger adds only tags, and a newline where another source interrupts an unfinished line.
// Every method returns the bytes to write next. `stamp` precedes each tag.
class LineMerger {
 public:
  // An unfinished line that grows past `hold_limit` is passed on in pieces.
  explicit LineMerger(std::size_t hold_limit) : hold_limit_(hold_limit) {}

  std::string add(Source source, std::string_view bytes, std::string_view stamp);
  // Returns the unfinished line of a source that has ended.
  std::string flush(Source source, std::string_view stamp);
  // Formats a message of the launcher itself: untagged, on a line of its own.
  std::string announce(std::string_view text);

 private:
  void emit(Source source, std::string_view tag, std::string_view piece, std::string& merged);

  std::size_t hold_limit_;
  std::map<Source, std::string> held_;
  std::optional<Source> last_source_;
  char last_byte_ = '\n';
};

}  // namespace hvd::launcher
