#include "launcher/system/signals.h"

#include <sys/signalfd.h>
#include <unistd.h>

#include <csignal>

namespace hvd::launcher {
namespace {

sigset_t set_of(const std::vector<int>& signals) {
  sigset_t set;
  ::sigemptyset(&set);
  for (const int signal : signals) ::sigaddset(&set, signal);
  return set;
}

Descriptor divert_to_descriptor(const std::vector<int>& signals) {
  block_signals(signals);
  const sigset_t set = set_of(signals);
  return Descriptor::checked(::signalfd(-1, &set, SFD_CLOEXEC), "watch for signals");
}

}  // namespace

SignalWatch::SignalWatch(EventLoop& loop, const std::vector<int>& signals,
                         std::function<void(int)> handler)
    : watch_(loop, divert_to_descriptor(signals)), handler_(std::move(handler)) {
  watch_.when_readable([this] { deliver_pending(); });
}

void SignalWatch::deliver_pending() {
  signalfd_siginfo received{};
  while (::read(watch_.fd(), &received, sizeof(received)) > 0) {
    handler_(static_cast<int>(received.ssi_signo));
  }
  watch_.when_readable([this] { deliver_pending(); });
}

void block_signals(const std::vector<int>& signals) {
  const sigset_t set = set_of(signals);
  ::pthread_sigmask(SIG_BLOCK, &set, nullptr);
}

int await_signal(const std::vector<int>& signals) {
  const sigset_t set = set_of(signals);
  return ::sigwaitinfo(&set, nullptr);
}

bool is_ignored(int signal) {
  struct sigaction action{};
  return ::sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
}

void ignore_signal(int signal) { static_cast<void>(std::signal(signal, SIG_IGN)); }

void restore_default_action(int signal) { static_cast<void>(std::signal(signal, SIG_DFL)); }

// Unlike SIGSTOP, SIGTSTP is discarded where no shell is left to continue us.
void suspend_this_process() {
  const sigset_t stop = set_of({SIGTSTP});
  static_cast<void>(std::raise(SIGTSTP));
  ::pthread_sigmask(SIG_UNBLOCK, &stop, nullptr);
  ::pthread_sigmask(SIG_BLOCK, &stop, nullptr);
}

}  // namespace hvd::launcher
