// Runs the kernels' own code on the host, as a step of a stream.
#pragma once

#include "streams.h"

namespace simgpu {

// `arguments` points to the kernel's one parameter, which is copied at once.
void launch_pack(Stream& stream, unsigned blocks, const void* arguments);
void launch_adasum(Stream& stream, unsigned blocks, const void* arguments);

}  // namespace simgpu
