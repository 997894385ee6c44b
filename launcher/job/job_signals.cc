#include "launcher/job/job_signals.h"

#include <csignal>
#include <utility>

namespace hvd::launcher {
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

JobSignals::JobSignals(EventLoop& loop, bool is_scheduled, const Crew& crew, Fleet& fleet,
                       Watchdog& watchdog, std::function<void(int signal)> on_interrupt)
    : crew_(&crew),
      fleet_(&fleet),
      watchdog_(&watchdog),
      on_interrupt_(std::move(on_interrupt)),
      merger_(loop, is_scheduled ? kSchedulerSignalDelay : Clock::duration::zero(),
              [this](int signal) { act_on(signal); }),
      watch_(loop, signals_to_watch(), [this](int signal) { on_signal(signal); }) {}

void JobSignals::on_signal(int signal) {
  if (signal == SIGCHLD) {
    fleet_->check_processes();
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
  for (const int worker : crew_->running()) {
    fleet_->send((*crew_)[worker].host, order::Signal{worker, signal, to_group});
  }
}

}  // namespace hvd::launcher
