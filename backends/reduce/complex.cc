#include "backends/reduce/complex.h"

#include <complex>
#include <cstring>

namespace hvd {
namespace {

template <typename Real>
void multiply(std::byte* result, std::span<const std::byte* const> sources, std::size_t bytes,
              const Reduction& reduction) {
  for (std::size_t offset = 0; offset < bytes; offset += sizeof(std::complex<Real>)) {
    const auto load = [&](const std::byte* source) {
      std::complex<Real> value;
      std::memcpy(&value, source + offset, sizeof(value));
      return value * static_cast<Real>(reduction.prescale);
    };
    std::complex<Real> product = load(sources.front());
    for (const std::byte* source : sources.subspan(1)) product *= load(source);
    product *= static_cast<Real>(reduction.postscale);
    std::memcpy(result + offset, &product, sizeof(product));
  }
}

}  // namespace

void multiply_complex(std::byte* result, std::span<const std::byte* const> sources,
                      std::size_t bytes, const Reduction& reduction) {
  if (reduction.type == DataType::kComplex64)
    return multiply<float>(result, sources, bytes, reduction);
  multiply<double>(result, sources, bytes, reduction);
}

}  // namespace hvd
