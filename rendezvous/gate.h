// Accepts connections, and lets through only those that prove the job's secret.
#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "common/descriptor.h"
#include "common/log.h"
#include "rendezvous/secret.h"

namespace asio {
class io_context;
}

namespace hvd {

// Belongs to the thread that runs `loop`. Handshakes run side by side, so a stranger delays nobody.
class Gate {
 public:
  // A handshake is one round trip. A member that was too slow for this limit dials again.
  static constexpr std::chrono::seconds kHandshakeLimit{2};
  // Beyond this the oldest handshake is dropped, so strangers cannot use up our descriptors.
  static constexpr std::size_t kMaxHandshakes = 256;

  Gate(asio::io_context& loop, Descriptor listener, const Secret& secret, const Log& log,
       std::function<void(Descriptor socket)> on_member);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate();

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace hvd
