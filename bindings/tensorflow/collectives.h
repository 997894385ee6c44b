// The kernels of the ops that talk to other ranks.
#pragma once

#include <cstdint>

namespace hvd::tf {

enum class Placement : std::uint8_t {
  kCpu,
  kGpu,
  kStagedGpu,  // TensorFlow copies the tensors to the host and back.
};

void register_collectives(Placement placement);

}  // namespace hvd::tf
