// The collectives on device memory, through NCCL. Each call only queues its work on a stream.
//
// The NCCL calls depend only on sizes and types, never on the addresses of a rank's tensors.
#pragma once

#include <span>
#include <vector>

#include "backends/algorithms/adasum.h"
#include "backends/gpu/communicator.h"
#include "backends/gpu/gpu_stream.h"
#include "backends/gpu/packer.h"
#include "backends/interface/backend.h"

namespace hvd {

// NCCL's type for elements of this type, once they are packed.
nccl::Type nccl_type_of(DataType type);

class NcclCollectives final : public Collectives {
 public:
  // All members must give the same `has_kernels`.
  NcclCollectives(Communicator& communicator, GpuStream& stream, bool has_kernels);

  // Reductions that it cannot run must be staged through host memory.
  static bool can_run(const Reduction& reduction, bool has_kernels);

  void allreduce(const InputSpans& input, const OutputSpans& output,
                 const Reduction& reduction) override;
  void reducescatter(const InputSpans& input, const Partition& parts, const OutputSpans& output,
                     const Reduction& reduction) override;
  void allgather(const InputSpans& input, const OutputSpans& output,
                 const Partition& parts) override;
  void broadcast(const InputSpans& input, const OutputSpans& output, int root) override;
  void alltoall(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                const Partition& received) override;

 private:
  struct Recipe;

  Recipe recipe_for(const Reduction& reduction, std::size_t bytes) const;
  void agree_on_flags(const InputSpans& input, std::byte* flags, Recipe& recipe);
  // Returns a single tensor's own memory if NCCL can use that, and otherwise packs the input into
  // `room`.
  const std::byte* flatten(const InputSpans& input, std::byte* room,
                           const Conversion& conversion = {}) const;
  bool is_even(const Partition& parts) const;
  void launch(std::vector<NcclCall> calls);

  Communicator* communicator_;
  GpuStream* stream_;
  bool has_kernels_;
  Packer packer_;
};

// Adasum on GPUs: the mean within each host, and Adasum between the hosts.
// `hosts` gives each member's host, numbered from 0. The number of hosts must be a power of two.
// `within_host` connects this host's members in order, and is null if there is only one. This needs
// our kernels.
void nccl_adasum(Communicator& everybody, Communicator* within_host, GpuStream& stream,
                 std::span<const int> hosts, std::span<const AdasumTensor> tensors,
                 const Reduction& reduction);

}  // namespace hvd
