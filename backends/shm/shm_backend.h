// Collectives between the ranks of one host, streamed through cache-sized slots.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/interface/backend.h"
#include "backends/shm/copies.h"
#include "backends/shm/in_place.h"
#include "backends/shm/lockstep.h"

namespace hvd {

// Negotiation rounds in shared memory: one step, after which every rank reads every message.
class ShmRounds final : public Rounds {
 public:
  explicit ShmRounds(Lockstep& lockstep) : lockstep_(&lockstep) {}

  std::size_t max_payload() const;

  void begin(std::string_view message, const InlinePayload& payload, bool peers_may_sleep) override;
  const RoundResult* await_end(Deadline deadline) override;
  bool await_peer(Deadline deadline) override { return lockstep_->await_any_next(deadline); }
  void wake() override { lockstep_->wake(); }

 private:
  std::size_t room_for_message(std::size_t payload_bytes) const;
  void fetch_overflow();

  Lockstep* lockstep_;
  RoundResult result_;
  Reduction reduction_;
  std::vector<const std::byte*> operands_;
  std::string sum_;
  // For messages that do not fit a slot.
  std::string own_overflow_;
  std::vector<std::size_t> missing_bytes_;
  std::vector<std::string> assembled_;
};

// Sums run in rank order. The output of a reducescatter may be our own part of its input, and the
// input of an allgather our own part of its output.
class ShmBackend final : public Backend {
 public:
  // `cores` is the number of cores that the segment's ranks have in total.
  ShmBackend(std::shared_ptr<const Segment> segment, int rank, int cores);

  // From now on, tensors that all ranks have in their heaps are not copied through the slots.
  void reduce_in_heaps(const Group& group) { in_place_.emplace(lockstep_, group); }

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

  std::size_t room_for_payload() const { return rounds_.max_payload(); }
  Lockstep::Counts counts() { return lockstep_.counts(); }
  bool has_core_per_rank() const { return cores_ >= size_; }
  void allow_spinning(bool allowed) override;
  void abort(const Error& cause) override { lockstep_.abort(cause); }

 private:
  bool may_be_in_heaps(const InputSpans& input) const;
  void allreduce_in_slots(const InputSpans& input, const OutputSpans& output,
                          const Reduction& reduction);
  void reducescatter_in_slots(const InputSpans& input, const Partition& parts,
                              const OutputSpans& output, const Reduction& reduction);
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
  std::optional<InPlaceReducer> in_place_;
};

}  // namespace hvd
