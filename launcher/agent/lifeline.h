// The agent's own TCP connection to the launcher's host, by which each end knows that the other is
// up. Orders travel through a remote shell, which may take hours to notice that a host has
// vanished.
#pragma once

#include <chrono>

#include "launcher/system/event_loop.h"
#include "rendezvous/health/vigil.h"

namespace hvd::launcher {

class Lifeline {
 public:
  // `socket` is connected to the rendezvous server. A launcher that is merely stopped is not a
  // loss.
  Lifeline(EventLoop& loop, Descriptor socket, int host, std::chrono::seconds silence_limit,
           Task on_loss);

  // Call it whenever an order has come.
  void hear() { vigil_.hear(); }

 private:
  bool is_broken() const;

  Descriptor socket_;
  std::chrono::seconds silence_limit_;
  Vigil vigil_;
};

}  // namespace hvd::launcher
