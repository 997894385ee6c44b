// Moves scattered tensors on a GPU into one flat buffer and back, with as few launches as can be.
#pragma once

#include <cstddef>

#include "backends/gpu/gpu.h"
#include "backends/gpu/kernels/pack.h"
#include "backends/spans.h"
#include "common/data_type.h"

namespace hvd {

// What happens to each element on the way. The default is a plain copy.
struct Conversion {
  DataType type = DataType::kUint8;
  double factor = 1;
  int divisor = 1;

  // NCCL has no 16-bit integers, so those are int32 in the flat buffer.
  bool widens() const { return type == DataType::kInt16 || type == DataType::kUint16; }
  bool is_copy() const { return factor == 1 && divisor == 1 && !widens(); }
  std::size_t flat_bytes(std::size_t bytes) const { return widens() ? 2 * bytes : bytes; }
};

// A complex number counts as two of its parts.
kernels::Format format_of(DataType type);

class Packer {
 public:
  // Without kernels it makes a copy for each tensor, and can do no other conversion.
  Packer(Gpu& gpu, bool has_kernels) : gpu_(&gpu), has_kernels_(has_kernels) {}

  // A lone tensor may be the flat buffer itself, unless it widens.
  void pack(const InputSpans& tensors, std::byte* flat, const Conversion& conversion = {}) const;
  void unpack(const std::byte* flat, const OutputSpans& tensors,
              const Conversion& conversion = {}) const;

 private:
  void launch(const InputSpans& tensors, const std::byte* flat, const Conversion& conversion,
              bool is_unpack) const;

  Gpu* gpu_;
  bool has_kernels_;
};

}  // namespace hvd
