#include "backends/shm/lockstep.h"

#include <sched.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "common/cores.h"

namespace hvd {
namespace {

// Several times the cost of a futex wake-up in a virtual machine. With a shorter spin, a rank that
// slept is so late for the next step that its peer goes to sleep too.
constexpr std::chrono::microseconds kSpinLimit{250};
// This many polls take a few microseconds.
constexpr int kPollsBetweenYields = 128;
// Hundreds of times the cost of a migration, in case the scheduler keeps undoing it.
constexpr std::chrono::milliseconds kMeanPauseBetweenMoves{20};
constexpr int kMovesInBurst = 8;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

template <typename Condition>
bool poll_briefly(Condition condition) {
  for (int poll = 0; poll < kPollsBetweenYields; ++poll) {
    if (condition()) return true;
    relax();
  }
  return false;
}

}  // namespace

Lockstep::Lockstep(std::shared_ptr<const Segment> segment, int rank)
    : segment_(std::move(segment)), rank_(rank) {}

void Lockstep::post() {
  ++step_;
  ++counts_.steps;
  first_missing_ = 0;
  head(rank_, step_).cpu.store(::sched_getcpu(), std::memory_order_relaxed);
  stamp(rank_, step_) = step_;
  Segment::Header& header = segment_->header();
  header.step_begun.notify();
  // Only the last rank to post wakes the sleepers, or every rank would wake once for each peer.
  if (header.step_complete.has_sleepers() && all_posted()) header.step_complete.notify();
}

bool Lockstep::await_all(Deadline deadline) {
  return await(segment_->header().step_complete, [this] { return all_posted(); }, deadline, true);
}

bool Lockstep::await_any_next(Deadline deadline) {
  return await(segment_->header().step_begun, [this] { return any_posted_next(); }, deadline, true);
}

void Lockstep::exchange() {
  post();
  await(
      segment_->header().step_complete, [this] { return all_posted(); }, Deadline::never(), false);
}

void Lockstep::wake() {
  woken_ = true;
  wake_sleepers();
}

void Lockstep::abort(const Error& cause) {
  aborted_.raise(cause);
  wake_sleepers();
}

Segment::SlotHead& Lockstep::head(int peer, std::uint32_t step) const {
  return *reinterpret_cast<Segment::SlotHead*>(segment_->slot(peer, step));
}

int Lockstep::last_cpu_of(int peer) const {
  const std::uint32_t latest = stamp(peer, step_) == step_ ? step_ : step_ - 1;
  return head(peer, latest).cpu.load(std::memory_order_relaxed);
}

// The scheduler puts a thread on the CPU of the one that woke it, and never separates two that take
// turns. Each step then costs a context switch, for up to seconds. So the higher of two such ranks
// migrates.
void Lockstep::leave_crowded_cpu() {
  const int own = ::sched_getcpu();
  int lower = 0;
  while (lower < rank_ && last_cpu_of(lower) != own) ++lower;
  if (lower == rank_ || Clock::now() < next_move_) return;
  next_move_ = std::max(next_move_, Clock::now() - kMovesInBurst * kMeanPauseBetweenMoves) +
               kMeanPauseBetweenMoves;
  std::vector<int> taken;
  taken.reserve(size());
  for (int peer = 0; peer < size(); ++peer)
    taken.push_back(peer == rank_ ? own : last_cpu_of(peer));
  move_away_from(taken);
}

template <typename Condition>
void Lockstep::spin(Condition condition, Deadline deadline) {
  if (condition()) return;
  const bool keeps_peer_off_cpu =
      first_missing_ < size() && last_cpu_of(first_missing_) == ::sched_getcpu();
  if (!keeps_peer_off_cpu && poll_briefly(condition)) return;
  leave_crowded_cpu();
  const Deadline limit =
      Deadline::after(std::min<Clock::duration>(kSpinLimit, deadline.remaining()));
  // Yield, in case the scheduler has put the awaited peer on this core.
  do {
    ::sched_yield();
  } while (!poll_briefly(condition) && !limit.has_passed());
}

bool Lockstep::all_posted() {
  while (first_missing_ < size() && stamp(first_missing_, step_) == step_) ++first_missing_;
  return first_missing_ == size();
}

bool Lockstep::any_posted_next() const {
  for (int peer = 0; peer < size(); ++peer) {
    if (stamp(peer, step_ + 1) == step_ + 1) return true;
  }
  return false;
}

template <typename Condition>
bool Lockstep::await(Futex& futex, Condition condition, Deadline deadline, bool is_wakeable) {
  const auto should_stop = [&] {
    return condition() || aborted_.is_raised() || (is_wakeable && woken_);
  };
  if (spins_) spin(should_stop, deadline);
  // Check the condition first, since a step that a peer completed before it died still counts.
  while (!condition()) {
    aborted_.throw_if_raised();
    if ((is_wakeable && woken_.exchange(false)) || deadline.has_passed()) return false;
    ++counts_.sleeps;
    futex.sleep_unless(should_stop, deadline);
  }
  return true;
}

// The futexes are shared, so this wakes other ranks too. They check their condition and sleep
// again.
void Lockstep::wake_sleepers() {
  segment_->header().step_begun.notify();
  segment_->header().step_complete.notify();
}

}  // namespace hvd
