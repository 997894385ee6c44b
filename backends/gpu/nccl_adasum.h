// Adasum on GPUs: the mean within each host, and Adasum between the hosts.
#pragma once

#include <span>

#include "backends/adasum.h"
#include "backends/gpu/communicator.h"
#include "backends/gpu/gpu_stream.h"

namespace hvd {

// `hosts` gives each member's host, numbered from 0. The number of hosts must be a power of two.
// `within_host` connects this host's members in order, and is null if there is only one. This needs
// our kernels.
void nccl_adasum(Communicator& everybody, Communicator* within_host, GpuStream& stream,
                 std::span<const int> hosts, std::span<const AdasumTensor> tensors,
                 const Reduction& reduction);

}  // namespace hvd
