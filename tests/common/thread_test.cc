// Tests that background threads leave signals to the user's threads.
#include "common/thread.h"

#include <pthread.h>

#include <array>
#include <catch2/catch.hpp>

namespace hvd {
namespace {

sigset_t blocked_signals() {
  sigset_t mask{};
  ::pthread_sigmask(SIG_BLOCK, nullptr, &mask);
  return mask;
}

TEST_CASE(
    "a background thread has a name and blocks all but faults, and its starter is unchanged") {
  const sigset_t before = blocked_signals();
  sigset_t inside{};
  std::array<char, 16> name{};
  start_thread("hvd-test", [&] {
    inside = blocked_signals();
    ::pthread_getname_np(::pthread_self(), name.data(), name.size());
  }).join();
  const sigset_t after = blocked_signals();

  CHECK(std::string(name.data()) == "hvd-test");
  for (const int signal : {SIGINT, SIGTERM, SIGPIPE, SIGCHLD}) {
    CHECK(::sigismember(&inside, signal) == 1);
    CHECK(::sigismember(&after, signal) == ::sigismember(&before, signal));
  }
  CHECK(::sigismember(&inside, SIGSEGV) == ::sigismember(&before, SIGSEGV));
}

}  // namespace
}  // namespace hvd
