// A byte stream on the event loop, for the PMI and PMIx protocols, which do not use our frames.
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

  // Never blocks: queues what the kernel does not take now. The data is dropped if the peer is
  // gone.
  void send(std::string_view bytes);

 private:
  void read();
  void write();

  Watch socket_;
  Handlers handlers_;
  std::string unsent_;
};

}  // namespace hvd::launcher
