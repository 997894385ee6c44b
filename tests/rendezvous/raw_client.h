// A member of a job whose frames a test writes itself.
#pragma once

#include <asio/io_context.hpp>
#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "net/resumable_channel.h"
#include "rendezvous/session.h"

namespace hvd::testing {

class RawClient {
 public:
  explicit RawClient(const RendezvousAddress& address) {
    Reached server = dial_encrypted({address.host}, address.port, address.secret, {});
    channel_.emplace(loop_, std::move(server), address.secret, std::chrono::seconds(30),
                     kMaxRendezvousFrame,
                     ResumableChannel::Handlers{[this](std::string_view) { ++frame_count_; },
                                                [this](const std::string&) { close(); }});
  }

  void send(std::string_view frame) { channel_->send(frame); }
  void close() { channel_.reset(); }

  // Returns whether the server closes the connection without having sent a frame.
  bool is_dropped() {
    const Deadline hang_guard = Deadline::after(std::chrono::seconds(20));
    while (channel_ && loop_.run_one_until(hang_guard.time()) > 0) {
    }
    return !channel_ && frame_count_ == 0;
  }

 private:
  asio::io_context loop_{1};
  std::optional<ResumableChannel> channel_;
  int frame_count_ = 0;
};

}  // namespace hvd::testing
