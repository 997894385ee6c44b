// The byte encoding of every message: variable-length numbers and counted strings.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

namespace hvd {

// Appends to a string that the caller owns.
class WireWriter {
 public:
  explicit WireWriter(std::string& bytes) : bytes_(&bytes) {}

  WireWriter& number(std::uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes_->push_back(static_cast<char>(value | 0x80));
    bytes_->push_back(static_cast<char>(value));
    return *this;
  }
  WireWriter& real(double value);
  WireWriter& text(std::string_view value) {
    number(value.size());
    bytes_->append(value);
    return *this;
  }

 private:
  std::string* bytes_;
};

// Never reads past its input: anything malformed throws an Error of kind kProtocol.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  std::uint64_t number(std::uint64_t max = std::numeric_limits<std::uint64_t>::max());
  int integer(int max = std::numeric_limits<int>::max()) { return static_cast<int>(number(max)); }
  template <typename Enum>
  Enum choice(Enum last) {
    return static_cast<Enum>(number(static_cast<std::uint64_t>(last)));
  }
  // Reads the length of a list. Each item takes at least a byte, so a forged length is rejected.
  std::size_t count() { return number(rest_.size()); }
  double real();
  // The result points into the input.
  std::string_view text();

  std::string_view rest() const { return rest_; }
  bool at_end() const { return rest_.empty(); }
  void expect_end() const;

 private:
  std::string_view rest_;
};

}  // namespace hvd
