#include "checksum.h"

#include "arguments.h"

#include <cstddef>
#include <cstdint>

// Highway compiles the rest of this file once per instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "checksum.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace hvd::python::HWY_NAMESPACE {
namespace {

// The sum of the 32-bit words, taken in 64 bits. It is 0 only if every byte is. The compiler
// vectorizes the loop for each instruction set.
std::uint64_t sum_words(const std::uint8_t* bytes, std::size_t count) {
  std::uint64_t pairs = 0;
  std::uint64_t uppers = 0;
  const std::size_t whole = count - count % sizeof(pairs);
  for (std::size_t offset = 0; offset < whole; offset += sizeof(pairs)) {
    std::uint64_t pair = 0;
    hwy::CopyBytes<sizeof(pair)>(bytes + offset, &pair);
    pairs += pair;
    uppers += pair >> 32;
  }
  for (std::size_t offset = whole; offset < count; ++offset) pairs += bytes[offset];
  return pairs - (uppers << 32) + uppers;
}

}  // namespace
}  // namespace hvd::python::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace hvd::python {

HWY_EXPORT(sum_words);

Reference checksum(PyObject* arguments) {
  const auto* bytes = static_cast<const std::uint8_t*>(to_address(item_of(arguments, 0)));
  const auto count = static_cast<std::size_t>(to_integer(item_of(arguments, 1)));
  return own(PyLong_FromUnsignedLongLong(HWY_DYNAMIC_DISPATCH(sum_words)(bytes, count)));
}

}  // namespace hvd::python
#endif
