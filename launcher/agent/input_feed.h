// Forwards the launcher's standard input to rank 0's pipe.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "launcher/system/event_loop.h"

namespace hvd::launcher {

class InputFeed {
 public:
  // `on_taken` runs when all bytes have been written to the pipe. It stops once the rank closes the
  // pipe.
  InputFeed(EventLoop& loop, Descriptor pipe, Task on_taken);

  // Empty `bytes` mean EOF. Call it again only after `on_taken`.
  void feed(std::string_view bytes);

 private:
  void write_pending();

  std::unique_ptr<Watch> pipe_;
  Task on_taken_;
  std::string pending_;
};

}  // namespace hvd::launcher
