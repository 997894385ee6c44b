// Adasum on GPUs: the mean within each host, and Adasum between the hosts.
#pragma once

#include <span>

#include "backends/adasum.h"
#include "backends/gpu/communicator.h"
#include "backends/gpu/gpu_stream.h"

namespace hvd {

// `hosts` numbers each member's from 0, and there is a power of two of them. `within_host` joins
// this host's members in order, and is null if there is only one. It needs the kernels.
void nccl_adasum(Communicator& everybody, Communicator* within_host, GpuStream& stream,
                 std::span<const int> hosts, std::span<const AdasumTensor> tensors,
                 const Reduction& reduction);

}  // namespace hvd
