// Runs a batch of GPU tensors on the CPU's backend, through pinned host memory.
#pragma once

#include "backends/gpu/pinned_arena.h"
#include "runtime/executor.h"

namespace hvd {

// The host waits for the inputs. The results are only queued on the GPU's stream.
void stage_through_host(const Batch& batch, Gpu& gpu, PinnedArena& pinned, Executor& executor);

}  // namespace hvd
