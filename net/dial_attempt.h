// One outgoing connection in the making, on an event loop: it connects, and runs the handshake.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "common/descriptor.h"
#include "common/error.h"
#include "net/endpoint.h"
#include "net/handshake.h"

namespace asio {
class io_context;
}

namespace hvd {

// It starts over whenever its packets go unanswered, and has no time limit: destroy it to give up.
// Use it only on the thread that runs `loop`.
class DialAttempt {
 public:
  // Has either a socket or an error. `tls` is set for a connection that stays encrypted.
  struct Result {
    Descriptor socket;
    std::optional<Tls> tls;
    std::optional<Error> error;
  };

  // Without `credentials` it only connects. `on_end` runs once, from the loop, and may destroy this
  // object.
  DialAttempt(asio::io_context& loop, const Endpoint& endpoint,
              std::optional<Credentials> credentials, AfterHandshake after,
              std::function<void(Result)> on_end);
  DialAttempt(const DialAttempt&) = delete;
  DialAttempt& operator=(const DialAttempt&) = delete;
  ~DialAttempt();

  // Whether the kernel of the other host has accepted the connection.
  bool is_connected() const;
  // The error for an attempt that is given up because its time has run out.
  Error explain_timeout() const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace hvd
