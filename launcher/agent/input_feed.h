// Feeds the launcher's standard input into rank 0's pipe.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "launcher/system/event_loop.h"

namespace hvd::launcher {

class InputFeed {
 public:
  // `on_taken` runs when the pipe has taken all that was fed; never once the rank has closed it.
  InputFeed(EventLoop& loop, Descriptor pipe, Task on_taken);

  // No bytes mean the end of the input. Call it again only after `on_taken`.
  void feed(std::string_view bytes);

 private:
  void write_pending();

  std::unique_ptr<Watch> pipe_;
  Task on_taken_;
  std::string pending_;
};

}  // namespace hvd::launcher
