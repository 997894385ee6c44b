// The collectives on device memory, through NCCL. Each call only queues its work on our stream.
//
// The NCCL calls that it makes depend on sizes and types alone, never on where a rank's tensors
// lie.
#pragma once

#include "backends/collectives.h"
#include "backends/gpu/communicator.h"
#include "backends/gpu/packer.h"

namespace hvd {

// How NCCL knows elements of this type, once they are packed.
nccl::Type nccl_type_of(DataType type);

class NcclCollectives final : public Collectives {
 public:
  // All members must give the same `has_kernels`.
  NcclCollectives(Communicator& communicator, bool has_kernels);

  // Others must be staged through the host.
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
  // A lone tensor's own memory where that will do, and else scratch.
  template <typename Byte>
  struct Flat {
    Byte* data = nullptr;
    GpuScratch scratch;
  };

  Flat<const std::byte> flatten(const InputSpans& input, const Conversion& conversion = {}) const;
  Flat<std::byte> room_for(const OutputSpans& output, const Conversion& conversion = {}) const;
  bool is_even(const Partition& parts) const;
  // One group, of a call for each member.
  void launch_for_each(const std::function<nccl::Result(int, nccl::Comm, cuda::Stream)>& call);

  Communicator* communicator_;
  const nccl::Api* api_;
  bool has_kernels_;
  Packer packer_;
};

}  // namespace hvd
