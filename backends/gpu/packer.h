// Packs scattered tensors on a GPU into one flat buffer and unpacks them, in as few launches as
// possible.
#pragma once

#include <cstddef>

#include "backends/gpu/gpu_stream.h"
#include "backends/gpu/kernels/pack.h"
#include "backends/interface/spans.h"
#include "common/data_type.h"

namespace hvd {

// The conversion of each element while it is packed or unpacked. The default is a plain copy.
struct Conversion {
  DataType type = DataType::kUint8;
  double factor = 1;
  int divisor = 1;
  kernels::Encoding encoding = kernels::Encoding::kPlain;
  Accumulator accumulator = Accumulator::kNone;
  // For the encodings that have flags.
  std::byte* flags = nullptr;
  std::size_t first_element = 0;
  float headroom = 1;

  // Whether it needs a flat buffer with wider elements. The 16-bit integers always do, since NCCL
  // has none that narrow.
  bool widens() const;
  bool is_copy() const {
    return factor == 1 && divisor == 1 && encoding == kernels::Encoding::kPlain && !widens();
  }
  std::size_t flat_bytes(std::size_t bytes) const {
    if (accumulator != Accumulator::kNone) return bytes / size_of(type) * size_of(accumulator);
    return widens() ? 2 * bytes : bytes;
  }
};

// A complex number counts as two floats.
kernels::Format format_of(DataType type);

class Packer {
 public:
  // Without kernels it makes a copy for each tensor, and can do no other conversion.
  Packer(const GpuStream& stream, bool has_kernels) : stream_(&stream), has_kernels_(has_kernels) {}

  // A single tensor may itself be the flat buffer, unless the conversion widens it.
  void pack(const InputSpans& tensors, std::byte* flat, const Conversion& conversion = {}) const;
  void unpack(const std::byte* flat, const OutputSpans& tensors,
              const Conversion& conversion = {}) const;

 private:
  void launch(const InputSpans& tensors, const std::byte* flat, const Conversion& conversion,
              bool is_unpack) const;

  const GpuStream* stream_;
  bool has_kernels_;
};

}  // namespace hvd
