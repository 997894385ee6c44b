// Reads the launcher's standard input from a thread of its own, a chunk at a time.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "launcher/system/event_loop.h"

namespace hvd::launcher {

// The input is shared with the shell, so it must not be made non-blocking. A blocked read cannot be
// interrupted, so the thread runs until EOF or the end of the process.
class InputReader {
 public:
  // `on_chunk` runs on the loop: once at the start, and then once for each read_more(). Empty
  // `bytes` mean EOF.
  InputReader(EventLoop& loop, std::function<void(const std::string& bytes)> on_chunk);

  void read_more();

 private:
  class Demand;
  std::shared_ptr<Demand> demand_;
};

}  // namespace hvd::launcher
