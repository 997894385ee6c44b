// What a rank reports in each heartbeat, and the time limits by which it is judged.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/variables.h"

namespace hvd {

// Each rank has its own silence limit. The stall limits of rank 0 apply to all; 0 means never.
struct Limits {
  int silence_seconds = kDefaultSilenceSeconds;
  int stall_warning_seconds = 0;
  int stall_shutdown_seconds = 0;
  int deadlock_shutdown_seconds = 0;
};

// An operation that the rank has started, and that has not finished.
struct Wait {
  enum class Stage : std::uint8_t {
    kOnHost,
    // The stages below are for work that has been handed to a GPU.
    kQueued,  // The GPU has yet to compute its inputs.
    kInNccl,
    kStaged,  // It goes through host memory, and its inputs are ready.
    kLast = kStaged,
  };

  std::uint64_t key = 0;     // The same on every rank that has started it.
  std::uint64_t ticket = 0;  // Distinguishes it from this rank's earlier operations of that name.
  std::string kind;          // "ALLREDUCE"
  std::string name;          // Empty for an unnamed one.
  std::uint64_t number = 0;  // The position of an unnamed one in its process set.
  int peer = 0;              // Only for a send or a receive.
  Stage stage = Stage::kOnHost;

  // "ALLREDUCE 'loss'", or "ALLREDUCE (unnamed operation 3) on the GPU".
  std::string describe() const;

  bool operator==(const Wait&) const = default;
};

// The pending operations of one process set, or the pending sends and receives.
struct QueueActivity {
  static constexpr std::size_t kMaxWaits = 32;
  static constexpr std::size_t kMaxFinished = 4;

  bool is_pairwise = false;
  // A GPU queue lists the oldest unfinished launch of each stream. A process set's launches have
  // the keys 1, 2, 3 and so on, and `finished_count` counts them.
  bool is_on_gpu = false;
  int process_set = 0;
  // Sorted by key. Every rank keeps the lowest keys, so truncated lists can still be compared.
  std::vector<Wait> waits;
  bool is_cut = false;
  std::uint64_t pending_count = 0;
  bool is_blocked = false;  // A thread of the program, or the GPU, waits for one of them.
  bool has_joined = false;
  std::uint64_t finished_count = 0;
  std::vector<std::string> last_finished;  // Oldest first.
  bool is_transferring = false;

  bool operator==(const QueueActivity&) const = default;
};

// Empty until the rank has connected to its peers.
using Activity = std::vector<QueueActivity>;

// For how long the program was blocked in one queue: until other ranks came, and while data moved.
struct QueueUsage {
  bool is_pairwise = false;
  int process_set = 0;
  std::uint64_t waiting_microseconds = 0;
  std::uint64_t transfer_microseconds = 0;
  std::uint64_t operations = 0;  // How many have finished.
};

// What a rank has done since its last heartbeat.
struct Usage {
  std::uint64_t microseconds = 0;  // Zero until the rank has connected to its peers.
  std::uint64_t steps = 0;
  std::vector<QueueUsage> queues;
  // The rank is blocked, and none of its threads is working or could go on by itself.
  bool is_idle = false;
};

// Collects what a rank reports when it is pinged: its pending operations, and unreachable peers.

// Keeps a callback or socket registered. Once this is destroyed, that is no longer in use.
using Registration = std::unique_ptr<void, std::function<void(void*)>>;

// Any thread may call it. It must outlive its registrations.
class HealthMonitor {
 public:
  explicit HealthMonitor(std::chrono::seconds silence_limit) : silence_limit_(silence_limit) {}

  // `source` must be quick. Do not destroy the registration while holding a lock that `source`
  // takes.
  Registration report(std::function<Activity()> source);
  // Likewise. `is_at_standstill` tells that the rank is blocked as it was at the last heartbeat.
  Registration report_usage(std::function<Usage(bool is_at_standstill)> source);
  // `silence` says for how long the link to `peer`, a rank of the job, has been down.
  Registration watch_link(std::function<std::chrono::milliseconds()> silence, int peer);

  // Call it once for each heartbeat.
  std::pair<Activity, Usage> sample();
  std::optional<int> find_unreachable_peer();

 private:
  struct Link {
    std::function<std::chrono::milliseconds()> silence;
    int peer;
  };

  const std::chrono::seconds silence_limit_;

  std::mutex source_mutex_;
  std::function<Activity()> source_;
  std::function<Usage(bool)> usage_source_;
  Activity last_activity_;

  std::mutex links_mutex_;
  std::list<Link> links_;
};

}  // namespace hvd
