// An agent's own connection to the launcher's host, by which each end knows that the other is up.
//
// Orders come through a remote shell, which may take hours to notice a host that has vanished.
#pragma once

#include <chrono>

#include "launcher/system/event_loop.h"
#include "rendezvous/health/vigil.h"

namespace hvd::launcher {

class Lifeline {
 public:
  // `socket` leads to the rendezvous server. A launcher that is merely stopped is not lost.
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
