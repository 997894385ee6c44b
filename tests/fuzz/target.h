// What a fuzz target is, and what all of them use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "common/error.h"

namespace hvd::fuzz {

// Each target defines it. Any exception that leaves it is a finding.
void try_input(std::string_view input);

// Aborts unless the property holds.
void require(bool holds, const char* property, const char* file = __builtin_FILE(),
             int line = __builtin_LINE());

// The result of `parse`, or nothing if it refuses its input in the one way that it may.
template <typename Parser>
auto unless_refused(ErrorKind refusal, Parser parse) -> std::optional<decltype(parse())> {
  try {
    return parse();
  } catch (const Error& error) {
    require(error.kind() == refusal && *error.what() != '\0', "a refusal has its kind and a text");
    return std::nullopt;
  }
}

// Cuts an input into parts. Past its end, they are zero or empty.
class Cutter {
 public:
  explicit Cutter(std::string_view input) : rest_(input) {}

  std::string_view take(std::size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  std::uint8_t byte() { return rest_.empty() ? 0 : static_cast<std::uint8_t>(take(1).front()); }
  // As many bytes as the next byte says.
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
