// Collects what a rank reports when it is pinged: its pending operations, and unreachable peers.
#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "rendezvous/health/activity.h"

namespace hvd {

// Keeps a callback or socket registered. Once this is destroyed, that is no longer in use.
using Registration = std::unique_ptr<void, std::function<void(void*)>>;

// Any thread may call it. It must outlive its registrations.
class Vitals {
 public:
  explicit Vitals(std::chrono::seconds silence_limit) : silence_limit_(silence_limit) {}

  // `source` must be quick. Do not destroy the registration while holding a lock that `source`
  // takes.
  Registration report(std::function<Activity()> source);
  // Destroy the registration before closing the socket. `peer` is a rank of the job.
  Registration watch_link(int socket, int peer);

  Activity activity();
  std::optional<int> find_unreachable_peer();

 private:
  struct Link {
    int socket;
    int peer;
  };

  const std::chrono::seconds silence_limit_;

  std::mutex source_mutex_;
  std::function<Activity()> source_;

  std::mutex links_mutex_;
  std::list<Link> links_;
};

}  // namespace hvd
