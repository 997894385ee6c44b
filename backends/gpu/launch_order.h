// Makes all ranks launch the GPU work that they share in one order, as NCCL needs to not deadlock.
//
// Process sets and messages are agreed on independently, so each takes a turn, by Skeen's
// algorithm: its members each propose a time, and take the latest. A rank launches when no proposal
// or turn of its own is earlier.
//
// A set that had the last turn on all of its members needs no new time, since nothing can come
// between its two launches. Each member reserves the next turn, and says so in the round of
// negotiation. But that round may last until other work has finished, which therefore cannot wait
// for the reservation. Such work goes through host memory, and the rank reserves no more.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

namespace hvd {

// Any thread may call it. An `owner` is the id of a process set, or any other number.
class LaunchOrder {
 public:
  // What a rank proposes while its next turn is reserved. Being the latest, it reaches all members.
  static constexpr std::uint64_t kNoTurn = UINT64_MAX;

  // It holds up later turns until it is destroyed, so the members must agree without delay.
  class Turn {
   public:
    Turn(LaunchOrder& order, int owner);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    std::uint64_t proposal() const { return time_; }
    // Blocks until this is the rank's only turn that may launch. False, at once, for kNoTurn.
    bool await(std::uint64_t latest_proposal);

   private:
    LaunchOrder* order_;
    int owner_;
    std::uint64_t time_ = kNoTurn;
  };

  // Nothing else launches on this rank while it lives.
  using Reservation = std::shared_ptr<void>;

  // `rank` is ours in the job. It keeps the proposals of different ranks from being equal.
  explicit LaunchOrder(int rank) : rank_(rank) {}

  // Null unless `owner` had the last turn, and no other is waiting. Never blocks.
  Reservation reserve(int owner);

 private:
  const int rank_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t latest_ = 0;
  std::set<std::uint64_t> times_;
  std::optional<int> last_owner_;
  bool is_reserved_ = false;
  bool has_met_a_reservation_ = false;
};

}  // namespace hvd
