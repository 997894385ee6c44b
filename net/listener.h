// Accepts connections. Every listening socket of the project is served by one of these classes.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <thread>

#include "common/deadline.h"
#include "common/descriptor.h"
#include "common/error.h"
#include "common/log.h"
#include "net/endpoint.h"
#include "net/secret.h"
#include "net/tls.h"

namespace asio {
class io_context;
}

namespace hvd {

// Gets an accepted socket, which is non-blocking and close-on-exec.
using ConnectionHandler = std::function<void(Descriptor socket)>;
using EncryptedConnectionHandler = std::function<void(EncryptedSocket connection)>;

// The accept loop. Use it only on the thread that runs `loop`. A handler may destroy it.
class Listener {
 public:
  // `socket` comes from Endpoint::listen(). `on_error` is called when accepting starts to fail, as
  // when the process is out of descriptors; the listener keeps trying. `pause` follows each
  // connection, which bounds the time that a flood of them can take.
  Listener(asio::io_context& loop, Descriptor socket, ConnectionHandler on_connection,
           std::function<void(const Error&)> on_error, Clock::duration pause = {});
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

 private:
  class State;
  std::shared_ptr<State> state_;
};

// Passes on only the connections that prove who they are, by net/handshake.h. Handshakes run
// concurrently, so a stranger delays nobody. Use it only on the thread that runs `loop`.
class AuthenticatingListener {
 public:
  // A handshake is two round trips. A member that was too slow for this limit dials again.
  static constexpr std::chrono::seconds kHandshakeLimit{2};
  // Beyond this the oldest handshake is dropped, so strangers cannot use up our descriptors.
  static constexpr std::size_t kMaxHandshakes = 256;

  // For the connections of dial(), which go on in the clear.
  AuthenticatingListener(asio::io_context& loop, Descriptor socket, const Secret& secret,
                         const Log& log, ConnectionHandler on_member);
  // For the connections of dial_encrypted().
  AuthenticatingListener(asio::io_context& loop, Descriptor socket, const Credentials& credentials,
                         const Log& log, EncryptedConnectionHandler on_member);
  AuthenticatingListener(const AuthenticatingListener&) = delete;
  AuthenticatingListener& operator=(const AuthenticatingListener&) = delete;
  ~AuthenticatingListener();

 private:
  class State;
  std::shared_ptr<State> state_;
};

// An AuthenticatingListener with its own event loop and thread. `on_member` runs on that thread,
// perhaps before the constructor has returned, so declare it after the members that it uses.
class BackgroundListener {
 public:
  BackgroundListener(const char* thread_name, const Endpoint& endpoint, const Secret& secret,
                     const Log& log, ConnectionHandler on_member);
  BackgroundListener(const BackgroundListener&) = delete;
  BackgroundListener& operator=(const BackgroundListener&) = delete;
  ~BackgroundListener();

  std::uint16_t port() const { return Endpoint::of(socket_).port(); }
  // For `on_member`, to serve the connection on the same thread.
  asio::io_context& loop() { return *loop_; }
  // Refuses further connections, and returns when no handler runs any more.
  void stop();

 private:
  Descriptor socket_;
  std::unique_ptr<asio::io_context> loop_;
  AuthenticatingListener listener_;
  std::thread thread_;
};

}  // namespace hvd
