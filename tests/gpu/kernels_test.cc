// The kernels' own arithmetic, on the host.
#include <catch2/catch.hpp>
#include <cmath>

#include "../backends/reference.h"
#include "backends/gpu/kernels/elements.h"
#include "gpu_job.h"

namespace hvd::testing {
namespace {

template <typename Half>
void check_every_value(DataType type) {
  for (unsigned bits = 0; bits <= 0xffff; ++bits) {
    const Half half{static_cast<std::uint16_t>(bits)};
    const float value = kernels::widen(half);
    const double exact = decode_floats(type, bytes_of(std::vector{half})).front();
    if (value != exact && !(std::isnan(value) && std::isnan(exact))) FAIL("widening " << bits);
    // Every tie, and its two neighbours.
    const float next = kernels::widen(Half{static_cast<std::uint16_t>(bits + 1)});
    const float tie = std::isfinite(next) ? value + ((next - value) / 2) : value * 1.001F;
    for (const float each : {value, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)}) {
      Half narrowed{};
      kernels::narrow(each, narrowed);
      const bool is_right = std::isnan(each)
                                ? std::isnan(kernels::widen(narrowed))
                                : bytes_of(std::vector{narrowed}) == encode_floats(type, {each});
      if (!is_right) FAIL("narrowing " << each);
    }
  }
  SUCCEED();
}

TEST_CASE("every 16-bit float is widened exactly, and rounding goes to even") {
  check_every_value<kernels::Float16>(DataType::kFloat16);
  check_every_value<kernels::Bfloat16>(DataType::kBfloat16);
}

TEST_CASE("integers are scaled toward zero, exactly, and up to their limits") {
  using kernels::scale_integer;
  CHECK(scale_integer<std::int32_t>(-3, 1, 2) == -1);
  CHECK(scale_integer<std::int64_t>(INT64_MAX, 1, 49) == INT64_MAX / 49);
  CHECK(scale_integer<std::uint64_t>(UINT64_MAX, 1, 3) == UINT64_MAX / 3);
  CHECK(scale_integer<std::int8_t>(100, 2, 1) == 127);
  CHECK(scale_integer<std::int8_t>(100, -2, 1) == -128);
  CHECK(scale_integer<std::uint16_t>(9, -1, 1) == 0);
}

}  // namespace
}  // namespace hvd::testing
