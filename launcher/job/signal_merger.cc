#include "launcher/job/signal_merger.h"

#include <utility>

#include "launcher/agent/protocol.h"

namespace hvd::launcher {

SignalMerger::SignalMerger(EventLoop& loop, Clock::duration delay, std::function<void(int)> deliver)
    : loop_(&loop), delay_(delay), deliver_(std::move(deliver)) {}

void SignalMerger::add(int signal, int witness) {
  Round& round = rounds_.try_emplace(signal, *loop_).first->second;
  const Clock::time_point now = Clock::now();
  const bool is_recent = !round.witnesses.empty() && now < round.start + kSignalCopyWindow;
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

void SignalMerger::hurry(int signal) {
  const auto found = rounds_.find(signal);
  if (found != rounds_.end() && std::exchange(found->second.is_delayed, false)) deliver_(signal);
}

}  // namespace hvd::launcher
