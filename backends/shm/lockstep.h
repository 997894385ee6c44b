// The synchronization under every shared-memory collective. In each step a rank fills its outbox,
// posts it, and waits until all ranks have posted. It may then read all their slots until it posts
// again. It may also write a result there, in a place that no other rank uses.
//
// Two slots per rank suffice, and no collective needs a closing barrier: when all have posted step
// t, none still uses step t - 1, whose slot is the outbox of step t + 1.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "backends/interface/first_error.h"
#include "backends/shm/segment.h"
#include "common/deadline.h"

namespace hvd {

// Only one thread at a time may drive it. Any thread may call wake() and abort().
class Lockstep {
 public:
  static constexpr std::size_t kNoteBytes = sizeof(Segment::SlotHead::note);

  // What this rank has done so far. Benchmarks compare these where they cannot compare times.
  struct Counts {
    std::uint64_t steps = 0;
    std::uint64_t sleeps = 0;
    // What its allreduces have read from and written to the slots and its peers' heaps.
    std::uint64_t bytes = 0;
  };

  Lockstep(std::shared_ptr<const Segment> segment, int rank);

  int rank() const { return rank_; }
  int size() const { return segment_->shape().ranks; }
  std::size_t capacity() const { return segment_->shape().slot_capacity; }
  Counts& counts() { return counts_; }

  // Each has capacity() bytes, and another kNoteBytes just before it.
  std::byte* outbox() const { return segment_->slot(rank_, step_ + 1) + sizeof(Segment::SlotHead); }
  std::byte* inbox(int peer) const {
    return segment_->slot(peer, step_) + sizeof(Segment::SlotHead);
  }

  void post();
  // Both return false if woken or past the deadline.
  bool await_all(Deadline deadline);
  bool await_any_next(Deadline deadline);
  // Posts, and waits for all ranks. wake() does not interrupt it.
  void exchange();

  void set_spinning(bool spins) { spins_ = spins; }
  void wake();
  void abort(const Error& cause);
  void throw_if_aborted() const { aborted_.throw_if_raised(); }

 private:
  Segment::SlotHead& head(int peer, std::uint32_t step) const;
  std::atomic<std::uint32_t>& stamp(int peer, std::uint32_t step) const {
    return head(peer, step).stamp;
  }
  int last_cpu_of(int peer) const;
  void leave_crowded_cpu();
  template <typename Condition>
  void spin(Condition condition, Deadline deadline);
  bool all_posted();
  bool any_posted_next() const;
  template <typename Condition>
  bool await(Futex& futex, Condition condition, Deadline deadline, bool is_wakeable);
  void wake_sleepers();

  std::shared_ptr<const Segment> segment_;
  int rank_;
  std::uint32_t step_ = 0;  // The last step that we posted.
  int first_missing_ = 0;   // All peers before this one have posted it too.
  Counts counts_;
  bool spins_ = false;
  Clock::time_point next_move_;
  std::atomic<bool> woken_ = false;
  FirstError aborted_;
};

}  // namespace hvd
