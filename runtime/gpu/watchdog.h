// Tracks how far this rank's GPUs have got, for its heartbeats.
//
// An NCCL kernel that hangs raises no error, so only its events show the hang. A separate thread
// queries them, since the driver may block and heartbeats must not.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "common/error.h"
#include "rendezvous/health/heartbeat.h"
#include "runtime/gpu/gpu_use.h"

namespace hvd {

// Any thread may call it.
class GpuWatchdog {
 public:
  // Used in place of a process set for a send or a receive.
  static constexpr int kMessages = -1;

  // `on_fault` gets the driver's errors, as after a device-side assert.
  GpuWatchdog(int rank, std::function<void(const Error&)> on_fault)
      : rank_(rank), on_fault_(std::move(on_fault)) {}
  GpuWatchdog(const GpuWatchdog&) = delete;
  GpuWatchdog& operator=(const GpuWatchdog&) = delete;
  ~GpuWatchdog();

  // All members of a set must register the same launches, in the same order. `wait` names the
  // launch, and holds the stage to report once it has started.
  void watch(int process_set, Wait wait, std::shared_ptr<GpuLaunch> launch);
  void forget(int process_set);

  // The result is up to a tenth of a second old.
  Activity activity();

 private:
  struct Entry {
    Wait wait;
    std::shared_ptr<GpuLaunch> launch;
  };
  struct Queue {
    std::deque<Entry> unfinished;
    std::uint64_t finished_count = 0;
    bool has_started = false;  // Whether the first launch has started.
  };
  // A process set; and for messages, the peer and the direction.
  using QueueId = std::pair<int, int>;
  using Lock = std::unique_lock<std::mutex>;

  void run();
  void update(Lock& lock, QueueId id);
  static void pop(Queue& queue);

  const int rank_;
  const std::function<void(const Error&)> on_fault_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<QueueId, Queue> queues_;
  std::uint64_t launch_count_ = 0;
  bool is_idle_ = false;
  bool is_stopping_ = false;
  std::thread thread_;  // Created at the first launch.
};

}  // namespace hvd
