// Starts background threads that do not take the user's signals, and tunes their scheduling.
#pragma once

#include <csignal>
#include <functional>
#include <thread>

namespace hvd {

// Blocks every signal in this thread while it lives, so that threads started meanwhile inherit
// that mask. Signals then reach the user's threads, and a write to a dead peer raises no SIGPIPE.
class SignalBlock {
 public:
  SignalBlock();
  SignalBlock(const SignalBlock&) = delete;
  SignalBlock& operator=(const SignalBlock&) = delete;
  ~SignalBlock();

 private:
  sigset_t previous_{};
};

// Starts a thread with signals blocked. `name` shows in top and gdb: 15 characters at most.
std::thread start_thread(const char* name, std::function<void()> body);

// Asks for the shortest time slices for the calling thread, so that a thread that feeds the network
// runs at once while training keeps all cores busy. It gets no more CPU time, but Linux 6.12 and
// later let it preempt others when it wakes. Older kernels ignore the request.
void ask_to_run_promptly();

}  // namespace hvd
