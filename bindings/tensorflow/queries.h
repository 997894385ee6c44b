// The kernels that return this process's rank and size while a graph runs.
#pragma once

namespace hvd::tf {

// `device` is "CPU" or "GPU". The answers are in host memory on both.
void register_queries(const char* device);

}  // namespace hvd::tf
