#include "net/resumable_channel.h"

#include <algorithm>
#include <asio/io_context.hpp>
#include <asio/steady_timer.hpp>
#include <deque>
#include <list>
#include <map>
#include <utility>

#include "common/wire.h"
#include "net/channel.h"
#include "net/dial_attempt.h"
#include "net/link_health.h"
#include "net/listener.h"

namespace hvd {
namespace {

// Every frame on a connection is one of these.
struct Envelope {
  enum class Kind : std::uint8_t {
    kOpen,    // The caller's first. `number` counts its connections, and `bytes` name the channel.
    kResume,  // Like kOpen, from a caller that has had an answer, so that the channel must exist.
    kData,    // `number` counts the sender's frames.
    kProbe,   // It gives the caller's kernel something to have acknowledged.
    kAnswer,  // The answer to kOpen, kResume and kProbe.
    kLast = kAnswer,
  };

  Kind kind = Kind::kData;
  std::uint64_t received = 0;  // How many frames of kind kData the sender has got.
  std::uint64_t number = 0;
  std::string bytes;
};

auto fields_of(Envelope& it) { return std::tie(it.kind, it.received, it.number, it.bytes); }

constexpr std::size_t kEnvelopeBytes = 32;
// Longer than the time between the server's pings, so that a rank normally sends no probes.
constexpr std::chrono::milliseconds kQuietTime{750};
// The kernel repeats a lost SYN only after a second or more, so a new attempt starts this often.
constexpr std::chrono::milliseconds kTickPeriod{250};
// Enough for a long link, or for a listener at which all of a large job's ranks arrive at once.
constexpr std::chrono::seconds kAttemptLifetime{3};
// Linux gives a connection up after about 15 minutes, so no kOpen arrives later than this.
constexpr std::chrono::minutes kLatestOpening{30};
constexpr std::chrono::seconds kUnopenedProbeDelay{60};

}  // namespace

struct ResumableChannel::Connection {
  // Until it has an owner, it belongs to the listener, whose handlers are `unowned`.
  Connection(asio::io_context& loop, EncryptedSocket link, std::size_t max_frame,
             Channel::Handlers unowned = {});

  std::weak_ptr<State> owner;
  int socket;  // Owned by the channel.
  Channel channel;
};

class ResumableChannel::State : public std::enable_shared_from_this<State> {
 public:
  // What the caller needs to dial again.
  struct Listener {
    Endpoint endpoint;
    Secret secret;
    std::string channel_name;
  };

  State(asio::io_context& loop, std::size_t max_frame)
      : loop_(&loop), max_frame_(max_frame), timer_(loop) {}

  void set_handlers(Handlers handlers) { handlers_ = std::move(handlers); }

  void watch_while_idle(std::chrono::seconds silence_limit) {
    silence_limit_ = silence_limit;
    if (current_) keep_probing(current_->socket, silence_limit);
  }

  void start_as_caller(Listener listener, EncryptedSocket first) {
    listener_ = std::move(listener);
    open(std::move(first));
  }

  // An opening that was held up may arrive after a later one, and is then ignored.
  void accept(std::unique_ptr<Connection> connection, const Envelope& opening) {
    if (opening.number < connection_count_) return;
    connection_count_ = opening.number;
    take(std::move(connection));
    superseded_.clear();
    last_heard_ = Clock::now();
    discard_before(opening.received);
    write({.kind = Envelope::Kind::kAnswer});
    send_again();
  }

  void send(std::string_view frame) {
    if (!current_) return;
    kept_.emplace_back(frame);
    write({.number = first_kept_ + kept_.size() - 1, .bytes = kept_.back()});
  }

  void receive(const Connection& from, std::string_view frame) {
    const auto envelope = decode_record<Envelope>(frame);
    last_heard_ = Clock::now();
    was_answered_ = true;
    if (&from == current_.get()) superseded_.clear();
    if (listener_ && !is_down_) tick_after(kQuietTime);
    discard_before(envelope.received);
    if (envelope.kind == Envelope::Kind::kProbe) write({.kind = Envelope::Kind::kAnswer});
    if (envelope.kind != Envelope::Kind::kData || envelope.number < received_) return;
    if (envelope.number > received_++) throw Error(ErrorKind::kProtocol, "a frame is missing");
    handlers_.on_frame(envelope.bytes);
  }

  void on_close(const Connection& from, const std::string& reason) {
    if (&from != current_.get()) return;
    const bool was_refused = !superseded_.empty();
    close();
    handlers_.on_close(was_refused ? "it gave up while the link to it was cut" : reason);
  }

  void close() {
    timer_.cancel();
    attempts_.clear();
    superseded_.clear();
    current_.reset();
  }

  // If a link is cut in one direction, the peer's retransmissions keep resetting the kernel's
  // measure. So the age of our unacknowledged bytes counts too.
  Clock::duration silence() const {
    Clock::duration time = unanswered_for(socket());
    if (time == Clock::duration{}) return time;
    const Clock::time_point now = Clock::now();
    if (unacknowledged_bytes(socket()) > 0) {
      time = std::max(time, now - std::max(waiting_since_, last_heard_));
    }
    return std::min(time, now - last_reached_);
  }

  Clock::time_point last_heard() const { return last_heard_; }
  Clock::time_point last_resumed() const { return last_resumed_; }
  int socket() const { return current_ ? current_->socket : -1; }

 private:
  struct Attempt {
    Clock::time_point start;
    std::unique_ptr<DialAttempt> dial;
  };

  // The old connection stays open until the listener has answered on the new one. Otherwise the
  // listener could see it close first, and take that for the caller's end.
  void take(std::unique_ptr<Connection> connection) {
    if (current_) {
      superseded_.push_back(std::move(current_));
      last_resumed_ = Clock::now();
    }
    current_ = std::move(connection);
    current_->owner = weak_from_this();
    ++connection_count_;
    if (silence_limit_.count() > 0) keep_probing(current_->socket, silence_limit_);
  }

  void write(Envelope envelope) {
    envelope.received = received_;
    if (unacknowledged_bytes(current_->socket) == 0) waiting_since_ = Clock::now();
    current_->channel.send(encode_record(envelope));
  }

  void send_again() {
    for (std::uint64_t number = first_kept_; const std::string& frame : kept_) {
      write({.number = number++, .bytes = frame});
    }
  }

  void discard_before(std::uint64_t number) {
    for (; first_kept_ < number && !kept_.empty(); ++first_kept_) kept_.pop_front();
  }

  // ---- Only the caller runs the rest. ----

  void open(EncryptedSocket link) {
    if (!listener_) return;
    attempts_.clear();
    take(std::make_unique<Connection>(*loop_, std::move(link), max_frame_));
    write({.kind = was_answered_ ? Envelope::Kind::kResume : Envelope::Kind::kOpen,
           .number = connection_count_ - 1,
           .bytes = listener_->channel_name});
    send_again();
    tick_after(kQuietTime);
    set_down(false);
  }

  void tick_after(Clock::duration delay) {
    timer_.expires_after(delay);
    timer_.async_wait([weak = weak_from_this()](asio::error_code cancelled) {
      const auto self = weak.lock();
      if (self && !cancelled && self->current_) self->tick();
    });
  }

  // Once the link was down, only a fresh connection ends the outage: the old one may work again in
  // one direction, and still be in backoff in the other. A listener that stays quiet although its
  // kernel answers is stopped. It is left alone after the limit, so that nothing piles up there.
  void tick() {
    tick_after(kTickPeriod);
    const Clock::time_point now = Clock::now();
    const bool is_unanswered = unanswered_for(current_->socket).count() > 0;
    const bool is_stopped = !is_unanswered && now - last_heard_ > silence_limit_;
    const bool is_down = is_unanswered || (is_down_ && !is_stopped);
    if (is_down) {
      dial_again();
    } else {
      attempts_.clear();
      if (!is_stopped && now - last_probe_ >= kQuietTime - kTickPeriod / 2) {
        last_probe_ = now;
        write({.kind = Envelope::Kind::kProbe});
      }
    }
    set_down(is_down);
  }

  void dial_again() {
    if (!listener_) return;
    const Clock::time_point now = Clock::now();
    attempts_.remove_if([now](const Attempt& it) { return now - it.start >= kAttemptLifetime; });
    const auto is_connected = [](const Attempt& it) { return it.dial->is_connected(); };
    if (std::ranges::any_of(attempts_, is_connected)) {
      last_reached_ = now;
      attempts_.remove_if(std::not_fn(is_connected));
      return;
    }
    // Any error may come from the outage, even a refusal.
    const auto on_end = [this](DialAttempt::Result result) {
      const auto self = shared_from_this();
      if (result.tls) open({std::move(result.socket), std::move(*result.tls)});
    };
    attempts_.push_back(
        {now, std::make_unique<DialAttempt>(*loop_, listener_->endpoint, listener_->secret,
                                            AfterHandshake::kEncrypted, on_end)});
  }

  void set_down(bool is_down) {
    if (std::exchange(is_down_, is_down) != is_down && handlers_.on_outage) {
      handlers_.on_outage(is_down);
    }
  }

  asio::io_context* loop_;
  std::size_t max_frame_;
  Handlers handlers_;
  std::chrono::seconds silence_limit_{};

  std::unique_ptr<Connection> current_;  // Null once the channel has closed.
  std::vector<std::unique_ptr<Connection>> superseded_;
  std::uint64_t connection_count_ = 0;

  std::deque<std::string> kept_;
  std::uint64_t first_kept_ = 0;
  std::uint64_t received_ = 0;

  Clock::time_point last_heard_ = Clock::now();
  Clock::time_point last_resumed_;
  Clock::time_point waiting_since_;

  std::optional<Listener> listener_;  // Set at the caller's end.
  asio::steady_timer timer_;
  std::list<Attempt> attempts_;
  Clock::time_point last_probe_;
  Clock::time_point last_reached_;  // When the listener's kernel last answered an attempt.
  bool is_down_ = false;
  bool was_answered_ = false;
};

ResumableChannel::Connection::Connection(asio::io_context& loop, EncryptedSocket link,
                                         std::size_t max_frame, Channel::Handlers unowned)
    : socket(link.socket.get()),
      channel(loop, std::move(link), max_frame + kEnvelopeBytes,
              {.on_frame =
                   [this, first = std::move(unowned.on_frame)](std::string_view frame) {
                     const auto state = owner.lock();
                     state ? state->receive(*this, frame) : first(frame);
                   },
               .on_close =
                   [this, early = std::move(unowned.on_close)](const std::string& reason) {
                     const auto state = owner.lock();
                     state ? state->on_close(*this, reason) : early(reason);
                   }}) {}

ResumableChannel::ResumableChannel(asio::io_context& loop, Reached first, const Secret& secret,
                                   std::chrono::seconds silence_limit, std::size_t max_frame,
                                   Handlers handlers)
    : state_(std::make_shared<State>(loop, max_frame)) {
  state_->set_handlers(std::move(handlers));
  state_->watch_while_idle(silence_limit);
  state_->start_as_caller({first.endpoint, secret, random_text(32)}, std::move(first.connection));
}

ResumableChannel::~ResumableChannel() {
  if (state_) state_->close();
}

void ResumableChannel::set_handlers(Handlers handlers) {
  state_->set_handlers(std::move(handlers));
}

void ResumableChannel::watch_while_idle(std::chrono::seconds silence_limit) {
  state_->watch_while_idle(silence_limit);
}

void ResumableChannel::send(std::string_view frame) { state_->send(frame); }

Clock::duration ResumableChannel::silence() const { return state_->silence(); }

Clock::time_point ResumableChannel::last_heard() const { return state_->last_heard(); }

Clock::time_point ResumableChannel::last_resumed() const { return state_->last_resumed(); }

int ResumableChannel::socket() const { return state_->socket(); }

class ResumableListener::State {
 public:
  State(asio::io_context& loop, Descriptor socket, const Secret& secret, const Log& log,
        std::size_t max_frame, std::function<void(ResumableChannel)> on_member)
      : loop_(&loop),
        max_frame_(max_frame),
        on_member_(std::move(on_member)),
        listener_(loop, std::move(socket), Credentials(secret), log,
                  [this](EncryptedSocket link) { await_opening(std::move(link)); }) {}

 private:
  using Connection = ResumableChannel::Connection;

  struct Known {
    std::weak_ptr<ResumableChannel::State> channel;
    Clock::time_point opened = Clock::now();
  };

  void await_opening(EncryptedSocket link) {
    probe_when_idle(link.socket.get(), kUnopenedProbeDelay);  // Its caller may vanish.
    const auto place = unopened_.emplace(unopened_.end());
    *place = std::make_unique<Connection>(
        *loop_, std::move(link), max_frame_,
        Channel::Handlers{
            .on_frame =
                [this, place](std::string_view frame) {
                  const auto opening = decode_record<Envelope>(frame);
                  std::unique_ptr<Connection> connection = std::move(*place);
                  unopened_.erase(place);
                  open(std::move(connection), opening);
                },
            .on_close = [this, place](const std::string& /*reason*/) { unopened_.erase(place); }});
  }

  // A connection for a channel that has ended is closed, which tells the caller so.
  void open(std::unique_ptr<Connection> connection, const Envelope& opening) {
    if (const auto found = channels_.find(opening.bytes); found != channels_.end()) {
      const auto channel = found->second.channel.lock();
      if (channel && channel->socket() >= 0) channel->accept(std::move(connection), opening);
      return;
    }
    if (opening.kind != Envelope::Kind::kOpen) return;
    forget_ended_channels();
    const auto channel = std::make_shared<ResumableChannel::State>(*loop_, max_frame_);
    channels_[opening.bytes].channel = channel;
    channel->accept(std::move(connection), opening);
    on_member_(ResumableChannel(channel));
  }

  // A name is kept for as long as a delayed kOpen could open its channel a second time.
  void forget_ended_channels() {
    if (channels_.size() < next_sweep_) return;
    std::erase_if(channels_, [now = Clock::now()](const auto& entry) {
      return entry.second.channel.expired() && now - entry.second.opened > kLatestOpening;
    });
    next_sweep_ = 2 * channels_.size() + 1;
  }

  asio::io_context* loop_;
  std::size_t max_frame_;
  std::function<void(ResumableChannel)> on_member_;
  std::list<std::unique_ptr<Connection>> unopened_;
  std::map<std::string, Known> channels_;  // By name.
  std::size_t next_sweep_ = 0;
  AuthenticatingListener listener_;
};

ResumableListener::ResumableListener(asio::io_context& loop, Descriptor socket,
                                     const Secret& secret, const Log& log, std::size_t max_frame,
                                     std::function<void(ResumableChannel)> on_member)
    : state_(std::make_unique<State>(loop, std::move(socket), secret, log, max_frame,
                                     std::move(on_member))) {}

ResumableListener::~ResumableListener() = default;

}  // namespace hvd
