#include "rendezvous/health/vigil.h"

#include <asio/io_context.hpp>
#include <asio/steady_timer.hpp>
#include <utility>

#include "common/awake_clock.h"
#include "rendezvous/health/silences.h"

namespace hvd {
namespace {

constexpr std::chrono::milliseconds kLookPeriod = kHeartbeatPeriod / 2;

}  // namespace

class Vigil::State : public std::enable_shared_from_this<State> {
 public:
  State(asio::io_context& loop, Clock::duration limit, std::function<void()> on_silence)
      : timer_(loop), limit_(limit), on_silence_(std::move(on_silence)) {}

  // While pings arrive on time, the timer never fires.
  void hear() {
    clock_.lap();
    silence_ = {};
    look_after(kHeartbeatPeriod + kLookPeriod);
  }

 private:
  void look_after(Clock::duration delay) {
    timer_.expires_after(delay);
    timer_.async_wait([weak = weak_from_this()](asio::error_code cancelled) {
      const auto self = weak.lock();
      if (self && !cancelled) self->look();
    });
  }

  void look() {
    silence_ += clock_.lap().awake;
    look_after(kLookPeriod);
    if (silence_ >= limit_) on_silence_();
  }

  asio::steady_timer timer_;
  Clock::duration limit_;
  std::function<void()> on_silence_;
  AwakeClock clock_;
  Clock::duration silence_{};
};

Vigil::Vigil(asio::io_context& loop, Clock::duration limit, std::function<void()> on_silence)
    : state_(std::make_shared<State>(loop, limit, std::move(on_silence))) {
  hear();
}

Vigil::~Vigil() = default;

void Vigil::hear() { state_->hear(); }

}  // namespace hvd
