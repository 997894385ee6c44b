#include "net/listener.h"

#include <sys/socket.h>

#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/steady_timer.hpp>
#include <map>
#include <utility>

#include "common/error.h"
#include "common/thread.h"
#include "net/handshake.h"
#include "net/link_health.h"

namespace hvd {
namespace {

// While accepting fails the socket stays readable, so trying again at once would spin.
constexpr std::chrono::milliseconds kAcceptRetry{50};

}  // namespace

class Listener::State : public std::enable_shared_from_this<State> {
 public:
  State(asio::io_context& loop, Descriptor socket, ConnectionHandler on_connection,
        std::function<void(const Error&)> on_error, Clock::duration pause)
      : socket_(loop, socket.release()),
        timer_(loop),
        on_connection_(std::move(on_connection)),
        on_error_(std::move(on_error)),
        pause_(pause) {}

  void await_connection() {
    socket_.async_wait(asio::posix::stream_descriptor::wait_read,
                       [weak = weak_from_this()](asio::error_code) {
                         if (const auto self = weak.lock()) self->accept();
                       });
  }

 private:
  // Asio's acceptor cannot set close-on-exec atomically, and the user's threads may fork any time.
  void accept() {
    Descriptor socket(
        ::accept4(socket_.native_handle(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    const int code = socket || errno == EAGAIN || errno == ECONNABORTED ? 0 : errno;
    resume_after(code == 0 ? pause_ : kAcceptRetry);
    if (socket) {
      on_connection_(std::move(socket));
    } else if (code != 0 && std::exchange(last_error_, code) != code) {
      on_error_(system_error("accept a connection", code));
    }
  }

  void resume_after(Clock::duration delay) {
    if (delay == Clock::duration{}) return await_connection();
    timer_.expires_after(delay);
    timer_.async_wait([weak = weak_from_this()](asio::error_code) {
      if (const auto self = weak.lock()) self->await_connection();
    });
  }

  asio::posix::stream_descriptor socket_;
  asio::steady_timer timer_;
  ConnectionHandler on_connection_;
  std::function<void(const Error&)> on_error_;
  Clock::duration pause_;
  int last_error_ = 0;
};

Listener::Listener(asio::io_context& loop, Descriptor socket, ConnectionHandler on_connection,
                   std::function<void(const Error&)> on_error, Clock::duration pause)
    : state_(std::make_shared<State>(loop, std::move(socket), std::move(on_connection),
                                     std::move(on_error), pause)) {
  state_->await_connection();
}

Listener::~Listener() = default;

class AuthenticatingListener::State : public std::enable_shared_from_this<State> {
 public:
  State(asio::io_context& loop, Descriptor socket, Credentials credentials, AfterHandshake after,
        Log log, EncryptedConnectionHandler on_member)
      : loop_(&loop),
        credentials_(std::move(credentials)),
        after_(after),
        log_(std::move(log)),
        on_member_(std::move(on_member)),
        listener_(
            loop, std::move(socket), [this](Descriptor accepted) { greet(std::move(accepted)); },
            [this](const Error& error) { log_.write(LogLevel::kWarning, error.what()); }) {}

 private:
  using CallerId = std::uint64_t;

  struct Caller {
    asio::posix::stream_descriptor socket;
    asio::steady_timer limit;
    Handshake handshake;
  };

  void greet(Descriptor socket) {
    if (callers_.size() >= kMaxHandshakes) drop(callers_.begin()->first, "too many are waiting");
    const CallerId id = next_id_++;
    std::string address = after_ == AfterHandshake::kClear ? Endpoint::of(socket).identity() : "";
    Caller arrival{.socket = asio::posix::stream_descriptor(*loop_, socket.release()),
                   .limit = asio::steady_timer(*loop_, kHandshakeLimit),
                   .handshake = Handshake(Tls::Role::kServer, credentials_, std::move(address))};
    Caller& caller = callers_.emplace(id, std::move(arrival)).first->second;
    caller.limit.async_wait([weak = weak_from_this(), id](asio::error_code) {
      if (const auto self = weak.lock()) self->time_out(id);
    });
    serve(id);
  }

  void serve(CallerId id) {
    const auto found = callers_.find(id);
    if (found == callers_.end()) return;
    Caller& caller = found->second;
    try {
      if (!advance_handshake(caller.handshake, caller.socket.native_handle())) {
        return drop(id, "it hung up during the handshake");
      }
    } catch (const Error& error) {
      return drop(id, error.what());
    }
    if (caller.handshake.is_done()) {
      EncryptedSocket member{Descriptor(caller.socket.release()), caller.handshake.take_tls()};
      callers_.erase(found);
      return on_member_(std::move(member));
    }
    caller.socket.async_wait(asio::posix::stream_descriptor::wait_read,
                             [weak = weak_from_this(), id](asio::error_code) {
                               if (const auto self = weak.lock()) self->serve(id);
                             });
  }

  // After an orderly close in an outage, the caller would wait out our kernel's backoff.
  void time_out(CallerId id) {
    const auto found = callers_.find(id);
    if (found == callers_.end()) return;
    reset_on_close(found->second.socket.native_handle());
    drop(id, "it did not finish the handshake in time");
  }

  void drop(CallerId id, const std::string& reason) {
    if (callers_.erase(id) > 0) log_.write(LogLevel::kDebug, "dropped a connection: " + reason);
  }

  asio::io_context* loop_;
  Credentials credentials_;
  AfterHandshake after_;
  Log log_;
  EncryptedConnectionHandler on_member_;
  std::map<CallerId, Caller> callers_;  // Oldest first.
  CallerId next_id_ = 0;
  Listener listener_;
};

AuthenticatingListener::AuthenticatingListener(asio::io_context& loop, Descriptor socket,
                                               const Secret& secret, const Log& log,
                                               ConnectionHandler on_member)
    : state_(std::make_shared<State>(loop, std::move(socket), secret, AfterHandshake::kClear, log,
                                     [take = std::move(on_member)](EncryptedSocket member) {
                                       take(std::move(member.socket));
                                     })) {}

AuthenticatingListener::AuthenticatingListener(asio::io_context& loop, Descriptor socket,
                                               const Credentials& credentials, const Log& log,
                                               EncryptedConnectionHandler on_member)
    : state_(std::make_shared<State>(loop, std::move(socket), credentials,
                                     AfterHandshake::kEncrypted, log, std::move(on_member))) {}

AuthenticatingListener::~AuthenticatingListener() = default;

BackgroundListener::BackgroundListener(const char* thread_name, const Endpoint& endpoint,
                                       const Secret& secret, const Log& log,
                                       ConnectionHandler on_member)
    : socket_(endpoint.listen()),
      loop_(std::make_unique<asio::io_context>(1)),
      listener_(*loop_, socket_.duplicate(), secret, log, std::move(on_member)),
      thread_(start_thread(thread_name, [this] { loop_->run(); })) {}

BackgroundListener::~BackgroundListener() { stop(); }

void BackgroundListener::stop() {
  loop_->stop();
  if (thread_.joinable()) thread_.join();
  // Closing the socket is not enough, since a forked child may hold a copy.
  ::shutdown(socket_.get(), SHUT_RDWR);
}

}  // namespace hvd
