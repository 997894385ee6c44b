// Collectives between the ranks of one host, streamed through cache-sized slots.
#pragma once

#include <memory>
#include <vector>

#include "backends/backend.h"
#include "backends/shm/lockstep.h"
#include "backends/shm/moves.h"
#include "backends/shm/shm_rounds.h"

namespace hvd {

// Sums run in rank order.
class ShmBackend final : public Backend {
 public:
  // `cores` is the number of cores that the segment's ranks have in total.
  ShmBackend(std::shared_ptr<const Segment> segment, int rank, int cores);

  Traits traits() const override;
  Rounds& rounds() override { return rounds_; }

  void allreduce(const InputSpans& input, const OutputSpans& output,
                 const Reduction& reduction) override;
  void reducescatter(const InputSpans& input, const Partition& parts, const OutputSpans& output,
                     const Reduction& reduction) override;
  void allgather(const InputSpans& input, const OutputSpans& output,
                 const Partition& parts) override;
  void broadcast(const InputSpans& input, const OutputSpans& output, int root) override;
  void alltoall(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                const Partition& received) override;
  void barrier() override { lockstep_.exchange(); }

  void allow_spinning(bool allowed) override;
  void abort(const Error& cause) override { lockstep_.abort(cause); }

 private:
  void allreduce_in_one_step(const InputSpans& input, const OutputSpans& output,
                             const Reduction& reduction);
  void allreduce_pipelined(const InputSpans& input, const OutputSpans& output,
                           const Reduction& reduction);

  // Reduces `range` of our own input with what lies at `offset` in every peer's inbox.
  void reduce_inboxes(const InputSpans& input, Range range, std::size_t offset, std::byte* result,
                      const Reduction& reduction);

  Lockstep lockstep_;
  ShmRounds rounds_;
  int rank_;
  int size_;
  int cores_;
  std::vector<int> peers_;  // Starting after us, so that ranks do not all read the same slot.
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> places_;
  ReduceAndReturn reduce_and_return_;
};

}  // namespace hvd
