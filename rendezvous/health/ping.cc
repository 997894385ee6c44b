#include "rendezvous/health/ping.h"

#include <algorithm>
#include <asio/io_context.hpp>
#include <asio/steady_timer.hpp>
#include <utility>

namespace hvd {

void PingTracker::hear(Id id) {
  const auto found = watched_.find(id);
  if (found != watched_.end()) found->second = {.limit = found->second.limit};
}

// TCP doubles its wait each time, up to a limit. So the next is no longer than all before together.
void PingTracker::excuse(Id id) {
  constexpr Clock::duration kLongestBackoff = std::chrono::seconds(120);
  const auto found = watched_.find(id);
  if (found == watched_.end()) return;
  Entry& entry = found->second;
  entry.excused = entry.silence + std::min(entry.silence, kLongestBackoff);
}

bool PingTracker::has_answers() const {
  return std::ranges::any_of(watched_, [](const auto& each) { return !each.second.owes_answer; });
}

std::vector<PingTracker::Id> PingTracker::advance(Clock::duration elapsed) {
  std::vector<Id> to_ask;
  for (auto& [id, entry] : watched_) {
    if (std::exchange(entry.owes_answer, true)) {
      entry.silence += elapsed;
    } else {
      to_ask.push_back(id);
    }
  }
  return to_ask;
}

Clock::duration PingTracker::silence_of(Id id) const {
  const auto found = watched_.find(id);
  return found == watched_.end() ? Clock::duration{} : found->second.silence;
}

std::vector<PingTracker::Id> PingTracker::expired() const {
  std::vector<Id> ids;
  for (const auto& [id, entry] : watched_) {
    if (entry.silence - entry.excused >= entry.limit) ids.push_back(id);
  }
  return ids;
}

bool PingTracker::is_overdue(Id id) const {
  const auto found = watched_.find(id);
  if (found == watched_.end()) return false;
  const Entry& entry = found->second;
  return 2 * (entry.silence - entry.excused) >= entry.limit;
}

namespace {

constexpr std::chrono::milliseconds kLookPeriod = kHeartbeatPeriod / 2;

}  // namespace

class PingTimeout::State : public std::enable_shared_from_this<State> {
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

PingTimeout::PingTimeout(asio::io_context& loop, Clock::duration limit,
                         std::function<void()> on_silence)
    : state_(std::make_shared<State>(loop, limit, std::move(on_silence))) {
  hear();
}

PingTimeout::~PingTimeout() = default;

void PingTimeout::hear() { state_->hear(); }

}  // namespace hvd
