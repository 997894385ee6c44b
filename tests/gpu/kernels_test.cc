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

}  // namespace
}  // namespace hvd::testing
