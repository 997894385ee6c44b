#include "launcher/job/job_signals.h"

#include <chrono>
#include <csignal>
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
  delay_end_ = now + delay_;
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

namespace {

// How long Ctrl-Z waits for hosts that do not answer.
constexpr std::chrono::seconds kSuspendWait{2};
// How long a scheduler may take to bring one signal to every host.
constexpr std::chrono::milliseconds kSchedulerSignalDelay{500};

std::vector<int> signals_to_watch() {
  std::vector<int> signals{SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2};
  for (const int signal : {SIGHUP, SIGTSTP}) {
    // A signal that nohup ignores stays ignored.
    if (!is_ignored(signal)) signals.push_back(signal);
  }
  return signals;
}

}  // namespace

JobSignals::JobSignals(EventLoop& loop, bool is_scheduled, const WorkerTable& worker_table,
                       AgentConnections& agents, Watchdog& watchdog,
                       std::function<void(int signal)> on_interrupt, Task on_warning)
    : worker_table_(&worker_table),
      connections_(&agents),
      watchdog_(&watchdog),
      on_interrupt_(std::move(on_interrupt)),
      on_warning_(std::move(on_warning)),
      merger_(loop, is_scheduled ? kSchedulerSignalDelay : Clock::duration::zero(),
              [this](int signal) { act_on(signal); }),
      watch_(loop, signals_to_watch(), [this](int signal) { on_signal(signal); }),
      end_timer_(loop) {}

void JobSignals::end_rank(const action::EndRank& end) {
  unsent_ends_.push_back(end);
  if (Clock::now() >= merger_.delay_end()) return send_ends();
  end_timer_.set(merger_.delay_end(), [this] { send_ends(); });
}

void JobSignals::send_ends() {
  for (const action::EndRank& end : std::exchange(unsent_ends_, {})) {
    connections_->send_or_cancel((*worker_table_)[end.worker].host,
                                 order::Signal{end.worker, end.signal, /*to_group=*/true});
  }
}

void JobSignals::on_signal(int signal) {
  if (signal == SIGCHLD) {
    connections_->check_processes();
  } else if (signal == SIGTSTP) {
    suspend();
  } else {
    merger_.add(signal, SignalMerger::kLauncher);
  }
}

void JobSignals::act_on(int signal) {
  if (signal != SIGUSR1 && signal != SIGUSR2) return on_interrupt_(signal);
  // Send these to the rank alone. They would kill its children, such as data loaders, which do not
  // expect them.
  signal_ranks(signal, /*to_group=*/false);
  on_warning_();
}

void JobSignals::suspend() {
  // The ranks have no terminal, so the kernel would discard a SIGTSTP.
  signal_ranks(SIGSTOP, /*to_group=*/true);
  // Our own threads deliver the orders to other hosts, so we suspend ourselves only after those
  // have arrived.
  watchdog_->after_orders(kSuspendWait, [this] {
    suspend_this_process();
    signal_ranks(SIGCONT, /*to_group=*/true);
  });
}

void JobSignals::signal_ranks(int signal, bool to_group) {
  for (const int worker : worker_table_->running()) {
    connections_->send((*worker_table_)[worker].host, order::Signal{worker, signal, to_group});
  }
}

}  // namespace hvd::launcher
