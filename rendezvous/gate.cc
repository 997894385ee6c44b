#include "rendezvous/gate.h"

#include <sys/socket.h>

#include <utility>

#include <array>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/steady_timer.hpp>
#include <map>

#include "common/error.h"
#include "rendezvous/handshake.h"

namespace hvd {
namespace {

// Out of descriptors the listener stays readable, so accepting again at once would spin.
constexpr std::chrono::milliseconds kAcceptRetry{50};

struct Visitor {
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

}  // namespace

class Gate::State : public std::enable_shared_from_this<State> {
 public:
  State(asio::io_context& loop, Descriptor listener, Secret secret, Log log,
        std::function<void(Descriptor)> on_member)
      : loop_(&loop),
        listener_(loop, listener.release()),
        retry_(loop),
        secret_(std::move(secret)),
        log_(std::move(log)),
        on_member_(std::move(on_member)) {}

  void await_visitor() {
    listener_.async_wait(asio::posix::stream_descriptor::wait_read,
                         [weak = weak_from_this()](asio::error_code) {
                           if (const auto self = weak.lock()) self->accept();
                         });
  }

 private:
  using VisitorId = std::uint64_t;

  void accept() {
    Descriptor socket(
        ::accept4(listener_.native_handle(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (socket) {
      greet(std::move(socket));
    } else if (errno != EAGAIN) {
      postpone(errno);
      return;
    }
    await_visitor();
  }

  void postpone(int code) {
    if (std::exchange(last_accept_error_, code) != code) {
      log_.write(LogLevel::kWarning, system_error("accept a connection", code).what());
    }
    retry_.expires_after(kAcceptRetry);
    retry_.async_wait([weak = weak_from_this()](asio::error_code) {
      if (const auto self = weak.lock()) self->accept();
    });
  }

  void greet(Descriptor socket) {
    if (visitors_.size() >= kMaxHandshakes) drop(visitors_.begin()->first, "too many are waiting");
    const VisitorId id = next_id_++;
    Visitor arrival{.socket = asio::posix::stream_descriptor(*loop_, socket.release()),
                    .limit = asio::steady_timer(*loop_, kHandshakeLimit),
                    .greeting = make_greeting()};
    Visitor& visitor = visitors_.emplace(id, std::move(arrival)).first->second;
    visitor.send(visitor.greeting);
    visitor.limit.async_wait([weak = weak_from_this(), id](asio::error_code) {
      if (const auto self = weak.lock()) self->drop(id, "it did not finish the handshake in time");
    });
    read(id, visitor);
  }

  // Takes no more than the answer: what follows belongs to the socket's next owner.
  void read(VisitorId id, Visitor& visitor) {
    visitor.socket.async_read_some(
        asio::buffer(visitor.answer) + visitor.received,
        [weak = weak_from_this(), id](asio::error_code error, std::size_t bytes) {
          const auto self = weak.lock();
          if (!self) return;
          if (error) {
            self->drop(id, "it hung up during the handshake");
          } else if (self->visitors_.contains(id)) {
            self->examine(id, bytes);
          }
        });
  }

  void examine(VisitorId id, std::size_t new_bytes) {
    Visitor& visitor = visitors_.at(id);
    visitor.received += new_bytes;
    const std::string_view answer(visitor.answer.data(), visitor.received);
    try {
      check_greeting(answer);
    } catch (const Error& error) {
      drop(id, error.what());
      return;
    }
    if (answer.size() < kAnswerBytes) {
      read(id, visitor);
    } else if (is_valid_answer(secret_, visitor.greeting, answer)) {
      visitor.send(make_acceptance(secret_, visitor.greeting, answer));
      Descriptor member(visitor.socket.release());
      visitors_.erase(id);
      on_member_(std::move(member));
    } else {
      visitor.send(make_refusal());
      drop(id, "it has the wrong secret");
    }
  }

  void drop(VisitorId id, const std::string& reason) {
    if (visitors_.erase(id) > 0) log_.write(LogLevel::kDebug, "dropped a connection: " + reason);
  }

  asio::io_context* loop_;
  asio::posix::stream_descriptor listener_;
  asio::steady_timer retry_;
  Secret secret_;
  Log log_;
  std::function<void(Descriptor)> on_member_;
  std::map<VisitorId, Visitor> visitors_;  // Oldest first.
  VisitorId next_id_ = 0;
  int last_accept_error_ = 0;
};

Gate::Gate(asio::io_context& loop, Descriptor listener, const Secret& secret, const Log& log,
           std::function<void(Descriptor)> on_member)
    : state_(
          std::make_shared<State>(loop, std::move(listener), secret, log, std::move(on_member))) {
  state_->await_visitor();
}

Gate::~Gate() = default;

}  // namespace hvd
