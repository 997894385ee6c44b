// The kernels that tell a graph, as it runs, where this process is in the job.
#pragma once

namespace hvd::tf {

// `device` is "CPU" or "GPU". The answers are in host memory on both.
void register_queries(const char* device);

}  // namespace hvd::tf
