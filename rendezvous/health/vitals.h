// What a rank looks at before it answers a ping: its operations, and its connections to peers.
#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "rendezvous/health/activity.h"

namespace hvd {

// Keeps something registered. Once it is destroyed, that is not in use and never will be.
using Registration = std::unique_ptr<void, std::function<void(void*)>>;

// Any thread may call it. It must outlive its registrations.
class Vitals {
 public:
  explicit Vitals(std::chrono::seconds silence_limit) : silence_limit_(silence_limit) {}

  // `source` must be quick. Its registration must not end under a lock that it takes.
  Registration report(std::function<Activity()> source);
  // The registration must end before the socket is closed. `peer` is a rank of the job.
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
