// The collectives on untyped memory, which CPU backends and NCCL both implement.
#pragma once

#include "backends/partition.h"
#include "backends/reduce/reduce.h"
#include "backends/spans.h"

namespace hvd {

// All members make the same calls in the same order. The output of an allreduce or a broadcast may
// be its input. Otherwise the two must not overlap.
class Collectives {
 public:
  Collectives() = default;
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  virtual ~Collectives() = default;

  virtual void allreduce(const InputSpans& input, const OutputSpans& output,
                         const Reduction& reduction) = 0;
  // Member r gets the reduction of part r of the input.
  virtual void reducescatter(const InputSpans& input, const Partition& parts,
                             const OutputSpans& output, const Reduction& reduction) = 0;
  // Part r of the output is the input of member r.
  virtual void allgather(const InputSpans& input, const OutputSpans& output,
                         const Partition& parts) = 0;
  // Only the root's input is read.
  virtual void broadcast(const InputSpans& input, const OutputSpans& output, int root) = 0;
  // Part r of the input goes to member r, and part r of the output comes from it.
  virtual void alltoall(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                        const Partition& received) = 0;
};

}  // namespace hvd
