// Measures the latency and bandwidth from one host to another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>

#include "common/deadline.h"
#include "net/channel.h"
#include "net/listener.h"

namespace hvd {

// Answers probes on every address of this host, from a background thread.
class ProbeTarget {
 public:
  ProbeTarget(const Secret& secret, const Log& log);
  ProbeTarget(const ProbeTarget&) = delete;
  ProbeTarget& operator=(const ProbeTarget&) = delete;
  ~ProbeTarget();

  std::uint16_t port() const { return listener_.port(); }

 private:
  void serve(Descriptor socket);

  std::list<std::unique_ptr<Channel>> channels_;
  BackgroundListener listener_;
};

inline constexpr std::size_t kMaxProbeBytes = std::size_t{16} << 20;

// Sends `bytes` to a ProbeTarget `repeats` times, and returns the shortest time until its answer.
// For a few bytes, that is the round-trip time. `socket` comes from dial().
Clock::duration time_probe(const Descriptor& socket, std::size_t bytes, int repeats,
                           const WaitLimit& wait_limit);

}  // namespace hvd
