// Runs a batch of GPU tensors on the CPU's backend, through pinned host memory.
#pragma once

#include "backends/gpu/gpu_stream.h"
#include "runtime/executor.h"

namespace hvd {

// The host waits for the inputs. The upload of the results is only queued on the stream.
void stage_through_host(const Batch& batch, GpuStream& stream, Executor& executor);

}  // namespace hvd
