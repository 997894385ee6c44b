// Sends and receives frames over a socket or a pair of pipes, on an event loop.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "common/descriptor.h"
#include "net/tls.h"

namespace asio {
class io_context;
}

namespace hvd {

// Use it only on the thread that runs `loop`, which must block or ignore SIGPIPE. Handlers run from
// the loop, never inside a call to the channel. A handler may destroy the channel, and no handler
// runs after that.
class Channel {
 public:
  struct Handlers {
    // If this throws an Error, the channel closes with that error as the reason.
    std::function<void(std::string_view frame)> on_frame;
    // Runs once, after all frames that arrived before the connection ended.
    std::function<void(const std::string& reason)> on_close;
    // Optional. Runs when queued_bytes() has fallen to zero after a send had to wait.
    std::function<void()> on_drained;
  };

  // With `tls`, the frames are encrypted. If its handshake is not done yet, the channel does it.
  // Without an `output`, the input is a socket that is used in both directions.
  Channel(asio::io_context& loop, Descriptor input, Descriptor output, std::optional<Tls> tls,
          std::size_t max_frame, Handlers handlers);
  Channel(asio::io_context& loop, EncryptedSocket connection, std::size_t max_frame,
          Handlers handlers);
  Channel(asio::io_context& loop, Descriptor socket, std::size_t max_frame, Handlers handlers);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  // Closes at once, and drops what is still queued.
  ~Channel();

  // Never blocks: queues what the kernel does not take now. The data is dropped if the peer is
  // gone.
  void send(std::string_view frame);
  std::size_t queued_bytes() const;

 private:
  class Stream;
  std::shared_ptr<Stream> stream_;
};

}  // namespace hvd
