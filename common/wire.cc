#include "common/wire.h"

#include <bit>

#include "common/error.h"

namespace hvd {
namespace {

[[noreturn]] void reject(const char* reason) {
  throw Error(ErrorKind::kProtocol, std::string("malformed message: ") + reason);
}

}  // namespace

// Round numbers such as 1.0 have zeros in their low bytes, so swapping the bytes makes them short.
WireWriter& WireWriter::real(double value) {
  return number(__builtin_bswap64(std::bit_cast<std::uint64_t>(value)));
}

double WireReader::real() { return std::bit_cast<double>(__builtin_bswap64(number())); }

std::uint64_t WireReader::number(std::uint64_t max) {
  std::uint64_t value = 0;
  for (unsigned shift = 0;; shift += 7) {
    if (rest_.empty()) reject("it ends inside a number");
    const auto byte = static_cast<std::uint8_t>(rest_.front());
    rest_.remove_prefix(1);
    if (shift == 63 && byte > 1) reject("a number has more than 64 bits");
    value |= static_cast<std::uint64_t>(byte & 0x7f) << shift;
    if (byte < 0x80) break;
  }
  if (value > max) reject("a number is out of range");
  return value;
}

std::string_view WireReader::text() {
  const std::uint64_t length = number();
  if (length > rest_.size()) reject("it ends inside a string");
  const std::string_view value = rest_.substr(0, length);
  rest_.remove_prefix(length);
  return value;
}

void WireReader::expect_end() const {
  if (!at_end()) reject("bytes follow its end");
}

}  // namespace hvd
