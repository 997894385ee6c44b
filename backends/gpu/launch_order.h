// Makes all ranks launch the GPU work that they share in one order, as NCCL needs to not deadlock.
//
// Process sets and messages are agreed on independently, so each takes a turn, by Skeen's
// algorithm: its members each propose a time, and take the latest. A rank launches when no proposal
// or turn of its own is earlier.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <set>

namespace hvd {

// Any thread may call it.
class LaunchOrder {
 public:
  // It holds up later turns until it is destroyed, so the members must agree without delay.
  class Turn {
   public:
    explicit Turn(LaunchOrder& order);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    std::uint64_t proposal() const { return time_; }
    // Blocks until this is the rank's only turn that may launch.
    void await(std::uint64_t latest_proposal);

   private:
    LaunchOrder* order_;
    std::uint64_t time_ = 0;
  };

  // `rank` is ours in the job. It keeps the proposals of different ranks from being equal.
  explicit LaunchOrder(int rank) : rank_(rank) {}

 private:
  const int rank_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::uint64_t latest_ = 0;
  std::set<std::uint64_t> times_;
};

}  // namespace hvd
