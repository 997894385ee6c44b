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
// Text that follows a lone \r is a progress bar, and is shown at once. If another source interrupts
// a line of which a part was shown, the line starts again in full.
// Every method returns the bytes to write next. `stamp` precedes each tag.
class LineMerger {
 public:
  // An unfinished line that grows past `hold_limit` is passed on in pieces.
  explicit LineMerger(std::size_t hold_limit) : hold_limit_(hold_limit) {}

  std::string add(Source source, std::string_view bytes, std::string_view stamp);
  // Shows an unfinished line, such as a prompt.
  std::string show(Source source, std::string_view stamp);
  bool holds_text_of(Source source) const;
  // Call it when the terminal has echoed a typed line, which ends the line that was showing.
  void note_echo();
  // Returns the unfinished line of a source that has ended.
  std::string flush(Source source, std::string_view stamp);
  // Formats a message of the launcher itself: untagged, on a line of its own.
  std::string announce(std::string_view text);

 private:
  struct Line {
    std::string text;
    std::size_t shown = 0;  // How much of the text has been written.
    bool is_bar = false;
  };

  bool is_showing(Source source) const;
  void show(Source source, std::string_view tag, Line& line, std::string& merged);
  void emit(Source source, std::string_view tag, std::string_view piece, bool is_bar,
            std::string& merged);

  std::size_t hold_limit_;
  std::map<Source, Line> unfinished_;
  std::optional<Source> last_source_;
  char last_byte_ = '\n';
  bool is_showing_bar_ = false;
};

}  // namespace hvd::launcher
