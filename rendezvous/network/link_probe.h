// Measures the latency and bandwidth from one host to another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <thread>

#include "common/patience.h"
#include "rendezvous/channel.h"
#include "rendezvous/gate.h"

namespace hvd {

// Answers probes on every address of this host, from a background thread.
class ProbeTarget {
 public:
  ProbeTarget(const Secret& secret, const Log& log);
  ProbeTarget(const ProbeTarget&) = delete;
  ProbeTarget& operator=(const ProbeTarget&) = delete;
  ~ProbeTarget();

  std::uint16_t port() const { return port_; }

 private:
  Descriptor listen();
  void serve(Descriptor socket);

  std::uint16_t port_ = 0;
  std::unique_ptr<asio::io_context> loop_;
  std::list<std::unique_ptr<Channel>> channels_;
  Gate gate_;
  std::thread thread_;
};

inline constexpr std::size_t kMaxProbeBytes = std::size_t{16} << 20;

// Sends `bytes` to a ProbeTarget `repeats` times, and returns the shortest time until its answer.
// For a few bytes, that is the round-trip time. `socket` comes from dial().
Clock::duration time_probe(const Descriptor& socket, std::size_t bytes, int repeats,
                           const Patience& patience);

}  // namespace hvd
