// Measures for how long the program is blocked in one queue, and for how much of that data moves.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <ctime>
#include <utility>

#include "rendezvous/health/heartbeat.h"

namespace hvd {

// It reads the kernel's coarse clock, which takes a few nanoseconds, and advances only at a timer
// tick. A short wait thus counts as a whole tick or as nothing, which is right on average.
class TimeMeter {
 public:
  // Call these three under the queue's mutex. Blocks may overlap.
  void begin_block() {
    if (blocks_++ == 0) mark_ = read();
  }
  void end_block() {
    if (--blocks_ == 0) settle();
  }
  // Returns the times since the last call.
  QueueUsage take() {
    if (blocks_ > 0) settle();
    const std::int64_t blocked = std::exchange(blocked_, 0);
    const std::int64_t moving = std::clamp<std::int64_t>(std::exchange(moving_, 0), 0, blocked);
    return {.waiting_microseconds = static_cast<std::uint64_t>(blocked - moving) / 1000,
            .transfer_microseconds = static_cast<std::uint64_t>(moving) / 1000};
  }

  // One thread at a time may call these two, in turns, and needs no mutex.
  void begin_transfer() { add_to_transfer_clock(1 - (2 * now())); }
  void end_transfer() { add_to_transfer_clock((2 * now()) - 1); }
  bool is_transferring() const {
    return (transfer_clock_.load(std::memory_order_relaxed) & 1) != 0;
  }

 private:
  struct Reading {
    std::int64_t time = 0;
    std::int64_t transfer_time = 0;
  };

  static std::int64_t now() {
    timespec time{};
    ::clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return (std::int64_t{time.tv_sec} * 1'000'000'000) + time.tv_nsec;
  }

  void add_to_transfer_clock(std::int64_t change) {
    transfer_clock_.store(transfer_clock_.load(std::memory_order_relaxed) + change,
                          std::memory_order_relaxed);
  }

  Reading read() const {
    const std::int64_t clock = transfer_clock_.load(std::memory_order_relaxed);
    const std::int64_t time = now();
    return {time, (clock >> 1) + ((clock & 1) != 0 ? time : 0)};
  }

  void settle() {
    const Reading before = std::exchange(mark_, read());
    blocked_ += mark_.time - before.time;
    moving_ += mark_.transfer_time - before.transfer_time;
  }

  // Twice the nanoseconds of all transfers. While one runs, the lowest bit is set, and its start
  // has been subtracted. So one load gives a consistent reading.
  std::atomic<std::int64_t> transfer_clock_ = 0;
  int blocks_ = 0;
  Reading mark_;
  std::int64_t blocked_ = 0;
  std::int64_t moving_ = 0;
};

}  // namespace hvd
