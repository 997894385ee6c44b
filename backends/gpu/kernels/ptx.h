// The kernels as PTX, which a driver compiles for its own GPU.
#pragma once

namespace hvd::kernels {

// Empty in a build that had no clang.
const char* ptx();

}  // namespace hvd::kernels
