// Makes all ranks launch their shared GPU work in the same order, without which NCCL can deadlock.
//
// Process sets and messages are negotiated independently, so each takes a turn, by Skeen's
// algorithm: its members each propose a logical time, and all use the latest. A rank launches when
// none of its own proposals or turns is earlier.
//
// A set that had the last turn on all its members needs no new time, since nothing can come between
// its two launches. Each member reserves the next turn, and says so in the negotiation round. But
// that round may last until other work has finished, so that work cannot wait for the reservation.
// It is staged through host memory instead, and the rank stops making reservations.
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
  // What a rank proposes while its next turn is reserved. It is the latest time, so all members get
  // it.
  static constexpr std::uint64_t kNoTurn = UINT64_MAX;

  // A turn blocks later turns until it is destroyed, so the members must agree on it without delay.
  class Turn {
   public:
    Turn(LaunchOrder& order, int owner);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    std::uint64_t proposal() const { return time_; }
    // Blocks until this turn may launch. Returns false at once for kNoTurn.
    bool await(std::uint64_t latest_proposal);

   private:
    LaunchOrder* order_;
    int owner_;
    std::uint64_t time_ = kNoTurn;
  };

  // While a reservation exists, nothing else launches on this rank.
  using Reservation = std::shared_ptr<void>;

  // `rank` is our rank in the job. It breaks ties between the proposals of different ranks.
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
