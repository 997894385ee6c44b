// The arithmetic of the simulated NCCL.
#pragma once

#include "communicator.h"

namespace simgpu {

std::size_t size_of(nccl::Type type);
// Combines the parts, which are equally long, in their order.
void reduce(const std::vector<Message>& parts, std::byte* result);

}  // namespace simgpu
