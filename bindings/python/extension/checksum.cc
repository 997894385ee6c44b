#include "checksum.h"

#include "arguments.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>

namespace hvd::python {
namespace {

// The sum of the 32-bit words, taken in 64 bits. It is 0 only if every byte is.
std::uint64_t sum_words(const std::byte* bytes, std::size_t count) {
  // Several sums at once, so that no addition waits for the one before it.
  std::array<std::uint64_t, 8> block{};
  std::array<std::uint64_t, block.size()> pairs{};
  std::array<std::uint64_t, block.size()> uppers{};
  const auto add = [&](std::size_t offset, std::size_t size) {
    std::memcpy(block.data(), bytes + offset, size);
    for (std::size_t lane = 0; lane < block.size(); ++lane) {
      pairs[lane] += block[lane];
      uppers[lane] += block[lane] >> 32;
    }
  };
  const std::size_t whole = count - count % sizeof(block);
  if (whole < count) add(whole, count - whole);
  for (std::size_t offset = 0; offset < whole; offset += sizeof(block)) add(offset, sizeof(block));
  const std::uint64_t upper = std::reduce(uppers.begin(), uppers.end());
  return std::reduce(pairs.begin(), pairs.end()) - (upper << 32) + upper;
}

}  // namespace

Reference checksum(PyObject* arguments) {
  const auto* bytes = static_cast<const std::byte*>(to_address(item_of(arguments, 0)));
  const auto count = static_cast<std::size_t>(to_integer(item_of(arguments, 1)));
  return own(PyLong_FromUnsignedLongLong(sum_words(bytes, count)));
}

}  // namespace hvd::python
