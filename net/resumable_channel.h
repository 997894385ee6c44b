// Encrypted frames that move to a fresh TCP connection after an outage, on an event loop.
//
// After an outage, TCP waits about as long again before it retransmits. A fresh connection has no
// such backoff. So both ends number their frames, and keep each until the other end has counted it.
// When the caller finds the link down, it dials until it gets through. Both ends then send their
// kept frames again, and drop those that arrive twice.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "common/deadline.h"
#include "common/log.h"
#include "net/dial.h"

namespace asio {
class io_context;
}

namespace hvd {

// It never gives up by itself: the owner judges silence(). Channel's rules for threads and handlers
// apply here too.
class ResumableChannel {
 public:
  struct Handlers {
    // If this throws an Error, the channel closes with that error as the reason.
    std::function<void(std::string_view frame)> on_frame;
    std::function<void(const std::string& reason)> on_close;
    // Optional, and only for the caller: it has found the link down, or no longer does.
    std::function<void(bool is_down)> on_outage;
  };

  // The caller's end. `first` leads to a ResumableListener.
  ResumableChannel(asio::io_context& loop, Reached first, const Secret& secret,
                   std::chrono::seconds silence_limit, std::size_t max_frame, Handlers handlers);
  ResumableChannel(ResumableChannel&&) noexcept = default;
  ResumableChannel& operator=(ResumableChannel&&) = delete;
  // Closes at once, and drops what is still queued.
  ~ResumableChannel();

  // For the listener's end, before its handler returns.
  void set_handlers(Handlers handlers);
  // Makes silence() work while nothing is sent. The caller's end does so from the start.
  void watch_while_idle(std::chrono::seconds silence_limit);

  void send(std::string_view frame);

  // For how long the kernel of the peer's host has not answered. Zero while it does.
  Clock::duration silence() const;
  // When the peer's process last sent anything. A caller that runs does so about once a second.
  Clock::time_point last_heard() const;
  // When the channel last moved to a fresh connection. The clock's epoch if it never has.
  Clock::time_point last_resumed() const;
  // The present connection, or -1 once the channel has closed.
  int socket() const;

 private:
  friend class ResumableListener;
  class State;
  struct Connection;

  explicit ResumableChannel(std::shared_ptr<State> state) : state_(std::move(state)) {}

  std::shared_ptr<State> state_;
};

// Accepts resumable channels, and passes each later connection to the channel that it resumes.
class ResumableListener {
 public:
  ResumableListener(asio::io_context& loop, Descriptor socket, const Secret& secret, const Log& log,
                    std::size_t max_frame, std::function<void(ResumableChannel)> on_member);
  ResumableListener(const ResumableListener&) = delete;
  ResumableListener& operator=(const ResumableListener&) = delete;
  ~ResumableListener();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace hvd
