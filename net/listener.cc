#include "net/listener.h"

#include <sys/socket.h>

#include <array>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/steady_timer.hpp>
#include <map>
#include <utility>

#include "common/error.h"
#include "common/thread.h"
#include "net/handshake.h"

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
  State(asio::io_context& loop, Descriptor socket, Secret secret, Log log,
        ConnectionHandler on_member)
      : loop_(&loop),
        secret_(std::move(secret)),
        log_(std::move(log)),
        on_member_(std::move(on_member)),
        listener_(
            loop, std::move(socket), [this](Descriptor accepted) { greet(std::move(accepted)); },
            [this](const Error& error) { log_.write(LogLevel::kWarning, error.what()); }) {}

 private:
  using HandshakeId = std::uint64_t;

  struct Handshake {
    asio::posix::stream_descriptor socket;
    asio::steady_timer limit;
    std::string greeting;
    std::array<char, kAnswerBytes> answer{};
    std::size_t received = 0;

    // A new socket always has room for these few bytes, and a dead one fails its next read.
    void send(std::string_view bytes) {
      ::send(socket.native_handle(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    }
  };

  void greet(Descriptor socket) {
    if (handshakes_.size() >= kMaxHandshakes)
      drop(handshakes_.begin()->first, "too many are waiting");
    const HandshakeId id = next_id_++;
    Handshake arrival{.socket = asio::posix::stream_descriptor(*loop_, socket.release()),
                      .limit = asio::steady_timer(*loop_, kHandshakeLimit),
                      .greeting = make_greeting()};
    Handshake& handshake = handshakes_.emplace(id, std::move(arrival)).first->second;
    handshake.send(handshake.greeting);
    handshake.limit.async_wait([weak = weak_from_this(), id](asio::error_code) {
      if (const auto self = weak.lock()) self->drop(id, "it did not finish the handshake in time");
    });
    read(id, handshake);
  }

  // Takes no more than the answer: what follows belongs to the socket's next owner.
  void read(HandshakeId id, Handshake& handshake) {
    handshake.socket.async_read_some(
        asio::buffer(handshake.answer) + handshake.received,
        [weak = weak_from_this(), id](asio::error_code error, std::size_t bytes) {
          const auto self = weak.lock();
          if (!self) return;
          if (error) {
            self->drop(id, "it hung up during the handshake");
          } else if (self->handshakes_.contains(id)) {
            self->examine(id, bytes);
          }
        });
  }

  void examine(HandshakeId id, std::size_t new_bytes) {
    Handshake& handshake = handshakes_.at(id);
    handshake.received += new_bytes;
    const std::string_view answer(handshake.answer.data(), handshake.received);
    try {
      check_greeting(answer);
    } catch (const Error& error) {
      drop(id, error.what());
      return;
    }
    if (answer.size() < kAnswerBytes) {
      read(id, handshake);
    } else if (is_valid_answer(secret_, handshake.greeting, answer)) {
      handshake.send(make_acceptance(secret_, handshake.greeting, answer));
      Descriptor member(handshake.socket.release());
      handshakes_.erase(id);
      on_member_(std::move(member));
    } else {
      handshake.send(make_refusal());
      drop(id, "it has the wrong secret");
    }
  }

  void drop(HandshakeId id, const std::string& reason) {
    if (handshakes_.erase(id) > 0) log_.write(LogLevel::kDebug, "dropped a connection: " + reason);
  }

  asio::io_context* loop_;
  Secret secret_;
  Log log_;
  ConnectionHandler on_member_;
  std::map<HandshakeId, Handshake> handshakes_;  // Oldest first.
  HandshakeId next_id_ = 0;
  Listener listener_;
};

AuthenticatingListener::AuthenticatingListener(asio::io_context& loop, Descriptor socket,
                                               const Secret& secret, const Log& log,
                                               ConnectionHandler on_member)
    : state_(std::make_shared<State>(loop, std::move(socket), secret, log, std::move(on_member))) {}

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
