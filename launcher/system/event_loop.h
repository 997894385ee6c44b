// The launcher's event loop, with timers and descriptor watches. It is a thin wrapper around Asio.
#pragma once

#include <functional>
#include <memory>

#include "common/deadline.h"
#include "common/descriptor.h"

namespace asio {
class io_context;
}

namespace hvd::launcher {

using Task = std::function<void()>;

// Objects that are built on a loop must be used only on its thread, and must not outlive it.
class EventLoop {
 public:
  // Posts a task to the loop. Any thread may call it at any time; once the loop is gone it does
  // nothing.
  using Poster = std::function<void(Task)>;

  EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  ~EventLoop();

  // Returns after stop(). An exception from a task passes through.
  void run();
  void stop();

  Poster poster() const;
  asio::io_context& context();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Runs one task at a set time. A task that was replaced or cancelled never runs.
class Timer {
 public:
  explicit Timer(EventLoop& loop);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer();

  void set(Clock::time_point time, Task task);
  void cancel();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Owns a descriptor, makes it non-blocking, and runs a task once when it is ready. The task may
// destroy the watch, and none runs after that.
class Watch {
 public:
  Watch(EventLoop& loop, Descriptor descriptor);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  int fd() const;
  void when_readable(Task task);
  void when_writable(Task task);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace hvd::launcher
