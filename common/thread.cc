#include "common/thread.h"

#include <pthread.h>

namespace hvd {

SignalBlock::SignalBlock() {
  sigset_t all;
  ::sigfillset(&all);
  // If a fault signal were blocked, it would kill the process without running its crash handler.
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) ::sigdelset(&all, fault);
  ::pthread_sigmask(SIG_BLOCK, &all, &previous_);
}

SignalBlock::~SignalBlock() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

std::thread start_thread(const char* name, std::function<void()> body) {
  const SignalBlock block;
  return std::thread([name, run = std::move(body)] {
    ::pthread_setname_np(::pthread_self(), name);
    run();
  });
}

}  // namespace hvd
