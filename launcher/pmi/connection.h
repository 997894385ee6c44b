// A stream of bytes in both directions on the event loop, for protocols that have no frames of
// ours.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "launcher/system/event_loop.h"

namespace hvd::launcher {

// Handlers run from the loop, and may destroy the connection.
class Connection {
 public:
  struct Handlers {
    std::function<void(std::string_view bytes)> on_bytes;
    Task on_end;
  };

  Connection(EventLoop& loop, Descriptor socket, Handlers handlers);

  // Never blocks: what the kernel does not take now is queued. Lost if the peer is gone.
  void send(std::string_view bytes);

 private:
  void read();
  void write();

  Watch socket_;
  Handlers handlers_;
  std::string unsent_;
};

}  // namespace hvd::launcher
