// Completes TensorFlow's asynchronous calls on our own thread, in the order in which the library
// finishes them. That must not happen in the library's notification, since completing a call may
// run further kernels.
#pragma once

#include <condition_variable>
#include <mutex>

namespace hvd::tf {

class Call;

// Any thread may call it.
class Completions {
 public:
  // Starts the thread at the first call. It lasts as long as the process.
  static Completions& instance();

  // Takes over the call. It neither waits nor allocates.
  void add(Call* call) noexcept;

 private:
  Completions();
  [[noreturn]] void run();
  Call* take();

  std::mutex mutex_;  // Guards the list, and the links in its calls.
  std::condition_variable added_;
  Call* first_ = nullptr;
  Call** end_ = &first_;
};

}  // namespace hvd::tf
