// A member of a job whose frames a test writes itself.
#pragma once

#include <asio/io_context.hpp>
#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "net/channel.h"
#include "net/dial.h"
#include "rendezvous/session.h"

namespace hvd::testing {

class RawClient {
 public:
  explicit RawClient(const RendezvousAddress& address) {
    Reached server = dial_encrypted({address.host}, address.port, address.secret, {});
    channel_.emplace(loop_, std::move(server.connection), kMaxRendezvousFrame,
                     Channel::Handlers{[this](std::string_view) { ++frame_count_; },
                                       [this](const std::string&) { close(); }});
  }

  void send(std::string_view frame) { channel_->send(frame); }
  void close() { channel_.reset(); }

  // Returns whether the server closes the connection without having sent a frame.
  bool is_dropped() {
    while (channel_ && loop_.run_one_for(std::chrono::seconds(20)) > 0) {
    }
    return !channel_ && frame_count_ == 0;
  }

 private:
  asio::io_context loop_{1};
  std::optional<Channel> channel_;
  int frame_count_ = 0;
};

}  // namespace hvd::testing
