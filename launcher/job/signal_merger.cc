#include "launcher/job/signal_merger.h"

#include <chrono>
#include <utility>

namespace hvd::launcher {
namespace {

// With a longer window, two signals that a user sends to different processes would be merged.
constexpr std::chrono::seconds kCopyWindow{1};

}  // namespace

SignalMerger::SignalMerger(EventLoop& loop, Clock::duration delay, std::function<void(int)> deliver)
    : loop_(&loop), delay_(delay), deliver_(std::move(deliver)) {}

void SignalMerger::add(int signal, int witness) {
  Round& round = rounds_.try_emplace(signal, *loop_).first->second;
  const Clock::time_point now = Clock::now();
  const bool is_recent = !round.witnesses.empty() && now < round.start + kCopyWindow;
  if (is_recent && round.witnesses.insert(witness).second) return;

  hurry(signal);
  round.start = now;
  round.witnesses = {witness};
  round.is_delayed = true;
  if (delay_ == Clock::duration::zero()) {
    hurry(signal);
  } else {
    round.timer.set(now + delay_, [this, signal] { hurry(signal); });
  }
}

void SignalMerger::flush() {
  for (const auto& [signal, round] : rounds_) hurry(signal);
}

void SignalMerger::hurry(int signal) {
  if (std::exchange(rounds_.at(signal).is_delayed, false)) deliver_(signal);
}

}  // namespace hvd::launcher
