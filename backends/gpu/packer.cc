#include "backends/gpu/packer.h"

#include <algorithm>
#include <array>
#include <utility>

namespace hvd {
namespace {

using kernels::Format;
using kernels::PackArguments;

struct Unit {
  Format format;
  std::size_t bytes;
  bool is_vectorized = false;
};

// Copies and plain floats take the widest unit that every address and size allows.
Unit choose_unit(const InputSpans& tensors, const std::byte* flat, const Conversion& conversion) {
  cuda::Address bits = address_of(flat);
  tensors.for_each({0, tensors.size()}, [&](const std::byte* data, Range part) {
    bits |= address_of(data) | part.size;
  });
  const DataType type = conversion.type;
  if (conversion.is_copy()) {
    if (bits % 16 == 0) return {Format::kSixteenBytes, 16};
    return bits % 4 == 0 ? Unit{Format::kUint32, 4} : Unit{Format::kUint8, 1};
  }
  if (bits % 16 == 0 && is_real_float(type) && conversion.encoding == kernels::Encoding::kPlain) {
    return {format_of(type), 16, true};
  }
  return {format_of(type), size_of(type) / (is_complex(type) ? 2 : 1)};
}

}  // namespace

bool Conversion::widens() const {
  using enum kernels::Encoding;
  if (accumulator != Accumulator::kNone) return true;
  if (type == DataType::kInt16 || type == DataType::kUint16) return true;
  return size_of(type) == 2 &&
         (encoding == kFloat32 || encoding == kKeyForMin || encoding == kKeyForMax);
}

Format format_of(DataType type) {
  using enum Format;
  constexpr std::array<Format, kDataTypeCount> kFormats{
      kUint8,  kInt8,    kUint8,    kInt16,   kUint16,  kInt32,   kUint32, kInt64,
      kUint64, kFloat16, kBfloat16, kFloat32, kFloat64, kFloat32, kFloat64};
  return kFormats.at(static_cast<std::size_t>(type));
}

void Packer::pack(const InputSpans& tensors, std::byte* flat, const Conversion& conversion) const {
  const Range all{0, tensors.size()};
  if (conversion.is_copy() && (!has_kernels_ || tensors.contiguous(all) != nullptr)) {
    tensors.for_each(all, [&](const std::byte* data, Range part) {
      stream_->copy(flat + part.offset, data, part.size);
    });
  } else {
    launch(tensors, flat, conversion, false);
  }
}

void Packer::unpack(const std::byte* flat, const OutputSpans& tensors,
                    const Conversion& conversion) const {
  const Range all{0, tensors.size()};
  if (conversion.is_copy() && (!has_kernels_ || tensors.contiguous(all) != nullptr)) {
    tensors.for_each(all, [&](std::byte* data, Range part) {
      stream_->copy(data, flat + part.offset, part.size);
    });
  } else {
    launch({tensors, all}, flat, conversion, true);
  }
}

void Packer::launch(const InputSpans& tensors, const std::byte* flat, const Conversion& conversion,
                    bool is_unpack) const {
  const Unit unit = choose_unit(tensors, flat, conversion);
  const std::size_t width = unit.bytes;
  PackArguments batch{.flat = address_of(flat),
                      .flags = address_of(conversion.flags),
                      .first_element = conversion.first_element,
                      .factor = conversion.factor,
                      .headroom = conversion.headroom,
                      .divisor = conversion.divisor,
                      .format = unit.format,
                      .encoding = conversion.encoding,
                      .accumulator = conversion.accumulator,
                      .is_unpack = is_unpack,
                      .is_vectorized = unit.is_vectorized};
  std::uint32_t elements = 0;
  const auto flush = [&] {
    constexpr std::uint32_t kPerBlock = PackArguments::kElementsPerBlock;
    stream_->launch(Gpu::Kernel::kPack, (elements + kPerBlock - 1) / kPerBlock, &batch);
    batch.first_element += elements;
    batch.flat += conversion.flat_bytes(std::exchange(elements, 0) * width);
    batch.tensor_count = 0;
  };
  tensors.for_each({0, tensors.size()}, [&](const std::byte* data, Range part) {
    for (std::size_t left = part.size / width; left > 0;) {
      const std::size_t taken = std::min<std::size_t>(left, PackArguments::kMaxElements - elements);
      batch.tensors[batch.tensor_count] = address_of(data + (part.size - (left * width)));
      batch.ends[batch.tensor_count++] = elements += static_cast<std::uint32_t>(taken);
      left -= taken;
      if (batch.tensor_count == PackArguments::kMaxTensors ||
          elements == PackArguments::kMaxElements) {
        flush();
      }
    }
  });
  if (elements > 0) flush();
}

}  // namespace hvd
