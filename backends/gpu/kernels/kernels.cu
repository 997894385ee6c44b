// The entry points of the kernels. Clang turns this into PTX, with no CUDA toolkit.
#pragma clang force_cuda_host_device begin
#include "backends/gpu/kernels/adasum.h"
#include "backends/gpu/kernels/pack.h"
#pragma clang force_cuda_host_device end

namespace hvd::kernels {

__attribute__((device)) static Thread this_thread() {
  return {static_cast<std::uint32_t>(__nvvm_read_ptx_sreg_ctaid_x()),
          static_cast<std::uint32_t>(__nvvm_read_ptx_sreg_tid_x())};
}

extern "C" __attribute__((global)) void hvd_pack(const PackArguments batch) {
  pack(batch, this_thread());
}

extern "C" __attribute__((global)) void hvd_adasum(const AdasumArguments call) {
  adasum(call, this_thread());
}

}  // namespace hvd::kernels
