// The interface of a fuzz target, and the helpers that all targets share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "common/error.h"

namespace hvd::fuzz {

// Each target defines this function. Any exception that escapes from it is a finding.
void try_input(std::string_view input);

// Aborts unless the property holds.
void require(bool holds, const char* property, const char* file = __builtin_FILE(),
             int line = __builtin_LINE());

// Returns the result of `parse`, or nothing if it rejects its input with the one permitted error.
template <typename Parser>
auto unless_refused(ErrorKind refusal, Parser parse) -> std::optional<decltype(parse())> {
  try {
    return parse();
  } catch (const Error& error) {
    require(error.kind() == refusal && *error.what() != '\0', "a refusal has its kind and a text");
    return std::nullopt;
  }
}

// Splits an input into parts. Parts past the end of the input are zero or empty.
class Cutter {
 public:
  explicit Cutter(std::string_view input) : rest_(input) {}

  std::string_view take(std::size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  std::uint8_t byte() { return rest_.empty() ? 0 : static_cast<std::uint8_t>(take(1).front()); }
  // Reads a length byte, and returns that many bytes.
  std::string_view piece() { return take(byte()); }
  std::string_view line() {
    const std::string_view text = take(rest_.find('\n'));
    take(1);
    return text;
  }
  std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
};

}  // namespace hvd::fuzz
