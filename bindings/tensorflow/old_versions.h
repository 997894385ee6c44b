// Provides what the C API of TensorFlow 2.8 to 2.12 lacks, through the C++ ABI of those releases.
#pragma once

#include <vector>

#include "c_api.h"

namespace hvd::tf {

struct AsyncKernel {
  const char* op_type;
  const char* device;
  Create create;
  ComputeAsync compute;
  Destroy destroy;
  std::vector<const char*> on_host;  // The arguments that are in host memory.
};

// Call it first, if the C API has no asynchronous kernels. It replaces the functions of api() that
// are missing or broken. It throws a Fault unless TensorFlow 2.<minor_version> is one of those
// releases, and has the ABI that we expect.
void load_old_abi(int minor_version);

void register_through_old_abi(const AsyncKernel& kernel);

}  // namespace hvd::tf
