#include "common/thread.h"

#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <utility>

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

namespace {

constexpr std::uint64_t kSliceNanoseconds = 100'000;

// The kernel's sched_attr, which glibc declares only from 2.41 on.
struct SchedulingAttributes {
  std::uint32_t size;
  std::uint32_t policy;
  std::uint64_t flags;
  std::int32_t nice;
  std::uint32_t priority;
  std::uint64_t runtime;
  std::uint64_t deadline;
  std::uint64_t period;
};

}  // namespace

void ask_to_run_promptly() {
  thread_local bool has_asked = false;
  if (std::exchange(has_asked, true)) return;
  SchedulingAttributes own{};
  if (::syscall(SYS_sched_getattr, 0, &own, sizeof(own), 0) != 0 || own.policy != SCHED_OTHER)
    return;
  own.runtime = kSliceNanoseconds;
  ::syscall(SYS_sched_setattr, 0, &own, 0);
}

}  // namespace hvd
