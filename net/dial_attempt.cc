#include "net/dial_attempt.h"

#include <asio/generic/stream_protocol.hpp>
#include <asio/io_context.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <utility>

#include "common/deadline.h"
#include "net/link_health.h"

namespace hvd {
namespace {

// A listener drops members only when it is overloaded, so dialling again at once would not help.
constexpr std::chrono::milliseconds kPauseAfterDrop{20};
// TCP repeats a lost SYN after one second, and then less often. Starting over this often keeps the
// gaps at one second, so that the end of an outage is noticed.
constexpr std::chrono::seconds kRestartPeriod{2};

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
  using Action = void (State::*)(asio::error_code);

  // Returns a handler that runs `action`, unless the attempt has ended or has hung up since. An
  // Error ends the attempt.
  std::function<void(asio::error_code)> step(Action action) {
    return [weak = weak_from_this(), action, hang_ups = hang_ups_](asio::error_code code) {
      const auto self = weak.lock();
      if (!self || self->has_ended_ || self->hang_ups_ != hang_ups) return;
      try {
        (*self.*action)(code);
      } catch (const Error& error) {
        self->result_.error = error;
      }
      self->has_ended_ = self->result_.socket || self->result_.error;
      if (self->has_ended_) self->on_end_(std::move(self->result_));
    };
  }

  void run_after(Clock::duration delay, Action action) {
    timer_.expires_after(delay);
    timer_.async_wait(step(action));
  }

  void connect(asio::error_code /*unused*/) {
    const asio::generic::stream_protocol::endpoint peer(endpoint_.address(), endpoint_.length());
    // Asio would open a socket that is not close-on-exec.
    Descriptor socket = endpoint_.open_socket();
    socket_.assign(peer.protocol(), socket.get());
    socket.release();
    socket_.async_connect(peer, step(&State::on_connected));
    run_after(kRestartPeriod, &State::restart_if_unanswered);
  }

  // A listener whose kernel answers is only busy, and we keep our place in its queue.
  void restart_if_unanswered(asio::error_code /*unused*/) {
    if (handshake_ && unanswered_for(socket_.native_handle()).count() == 0) {
      return run_after(kRestartPeriod, &State::restart_if_unanswered);
    }
    hang_up();
    connect({});
  }

  void on_connected(asio::error_code error) {
    if (error && !credentials_) throw Error(ErrorKind::kSystem, error.message());
    // The listener accepted us and has dropped us already, perhaps because we were suspended.
    if (error == asio::error::connection_reset) return redial();
    if (error) throw system_error("connect", error.value());
    // A Unix socket whose backlog is full fails with EAGAIN, which Asio reports as success.
    const auto peer = Endpoint::peer_of(socket_.native_handle());
    if (!peer && (credentials_ || endpoint_.address()->sa_family == AF_UNIX)) return redial();
    if (!peer || !credentials_) {
      result_.socket = Descriptor(socket_.release());
      return;
    }
    // The listener's reset may be lost in an outage, and one that closes just now sends none. We
    // would wait for its greeting in vain, but a keepalive probe provokes another reset.
    keep_probing(socket_.native_handle(), kRestartPeriod);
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
    hang_up();
    run_after(kPauseAfterDrop, &State::connect);
  }

  void hang_up() {
    ++hang_ups_;
    handshake_.reset();
    socket_.close();
  }

  Endpoint endpoint_;
  std::optional<Credentials> credentials_;
  AfterHandshake after_;
  std::function<void(Result)> on_end_;
  asio::generic::stream_protocol::socket socket_;
  asio::steady_timer timer_;
  std::optional<Handshake> handshake_;
  int hang_ups_ = 0;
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
