// Writes to a descriptor from a thread of its own, so that a slow reader never stalls the loop.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string_view>
#include <thread>

#include "launcher/system/event_loop.h"

namespace hvd::launcher {

// Non-blocking writes cannot be used: O_NONBLOCK would also affect the shell and the rest of the
// pipeline, and regular files ignore it.
class Writer {
 public:
  // Runs on the loop when backlog() has fallen. `error` is an errno if those bytes were lost.
  using ProgressHandler = std::function<void(int error)>;
  // To write to several files, pass an Output. It runs on the writer's thread, and returns an errno
  // or 0.
  using Output = std::function<int(int channel, std::string_view bytes)>;
  using ChannelHandler = std::function<void(int channel, int error)>;

  // `fd` must stay open for the life of the process.
  Writer(EventLoop& loop, int fd, ProgressHandler on_progress);
  Writer(EventLoop& loop, Output output, ChannelHandler on_progress);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  // Abandons the backlog. The loop must not run again.
  ~Writer();

  void write(std::string_view bytes, int channel = 0);
  std::size_t backlog() const { return backlog_; }

 private:
  class Queue;

  std::shared_ptr<Queue> queue_;
  ChannelHandler on_progress_;
  std::size_t backlog_ = 0;
  std::thread thread_;
};

}  // namespace hvd::launcher
