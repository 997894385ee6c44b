#include "net/dial_attempt.h"

#include <asio/generic/stream_protocol.hpp>
#include <asio/io_context.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <utility>

#include "net/link_health.h"

namespace hvd {
namespace {

// A listener drops members only when it is overloaded, so dialling again at once would not help.
constexpr std::chrono::milliseconds kPauseAfterDrop{20};

}  // namespace

class DialAttempt::State : public std::enable_shared_from_this<State> {
 public:
  State(asio::io_context& loop, const Endpoint& endpoint, std::optional<Credentials> credentials,
        AfterHandshake after, std::function<void(Result)> on_end)
      : endpoint_(endpoint),
        credentials_(std::move(credentials)),
        after_(after),
        on_end_(std::move(on_end)),
        socket_(loop),
        timer_(loop) {}

  void start() {
    asio::post(timer_.get_executor(), [run = step(&State::connect)] { run({}); });
  }

  bool is_connected() const { return handshake_ && !has_ended_; }
  bool keeps_being_dropped() const {
    return was_dropped_ && !(handshake_ && handshake_->was_greeted());
  }

 private:
  // Returns a handler that runs `action` unless the attempt is gone. An Error ends the attempt.
  std::function<void(asio::error_code)> step(void (State::*action)(asio::error_code)) {
    return [weak = weak_from_this(), action](asio::error_code code) {
      const auto self = weak.lock();
      if (!self) return;
      try {
        (*self.*action)(code);
      } catch (const Error& error) {
        self->result_.error = error;
      }
      self->has_ended_ = self->result_.socket || self->result_.error;
      if (self->has_ended_) self->on_end_(std::move(self->result_));
    };
  }

  void connect(asio::error_code /*unused*/) {
    const asio::generic::stream_protocol::endpoint peer(endpoint_.address(), endpoint_.length());
    // Asio would open a socket that is not close-on-exec.
    Descriptor socket = endpoint_.open_socket();
    socket_.assign(peer.protocol(), socket.get());
    socket.release();
    socket_.async_connect(peer, step(&State::on_connected));
  }

  void on_connected(asio::error_code error) {
    if (error && !credentials_) throw Error(ErrorKind::kSystem, error.message());
    if (error) throw system_error("connect", error.value());
    // A Unix socket whose backlog is full fails with EAGAIN, which Asio reports as success.
    const auto peer = Endpoint::peer_of(socket_.native_handle());
    if (!peer && (credentials_ || endpoint_.address()->sa_family == AF_UNIX)) return redial();
    if (!peer || !credentials_) {
      result_.socket = Descriptor(socket_.release());
      return;
    }
    // A listener that closes just now forgets the connection without a reset, and we would wait
    // for its greeting in vain. A keepalive probe provokes the reset.
    probe_when_idle(socket_.native_handle(), std::chrono::seconds(1));
    handshake_.emplace(Tls::Role::kClient, *credentials_,
                       after_ == AfterHandshake::kClear ? peer->identity() : "");
    shake_hands({});
  }

  void shake_hands(asio::error_code /*unused*/) {
    if (!handshake_ || !advance_handshake(*handshake_, socket_.native_handle())) return redial();
    if (!handshake_->is_done()) {
      return socket_.async_wait(asio::socket_base::wait_read, step(&State::shake_hands));
    }
    stop_probing(socket_.native_handle());
    if (after_ == AfterHandshake::kEncrypted) result_.tls = handshake_->take_tls();
    result_.socket = Descriptor(socket_.release());
  }

  void redial() {
    was_dropped_ = true;
    handshake_.reset();
    socket_.close();
    timer_.expires_after(kPauseAfterDrop);
    timer_.async_wait(step(&State::connect));
  }

  Endpoint endpoint_;
  std::optional<Credentials> credentials_;
  AfterHandshake after_;
  std::function<void(Result)> on_end_;
  asio::generic::stream_protocol::socket socket_;
  asio::steady_timer timer_;
  std::optional<Handshake> handshake_;
  bool was_dropped_ = false;
  bool has_ended_ = false;
  Result result_;
};

DialAttempt::DialAttempt(asio::io_context& loop, const Endpoint& endpoint,
                         std::optional<Credentials> credentials, AfterHandshake after,
                         std::function<void(Result)> on_end)
    : state_(std::make_shared<State>(loop, endpoint, std::move(credentials), after,
                                     std::move(on_end))) {
  state_->start();
}

DialAttempt::~DialAttempt() = default;

bool DialAttempt::is_connected() const { return state_->is_connected(); }

Error DialAttempt::explain_timeout() const {
  return {ErrorKind::kTransport, state_->keeps_being_dropped()
                                     ? "it kept hanging up during the handshake"
                                     : "it did not answer in time"};
}

}  // namespace hvd
