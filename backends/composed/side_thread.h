// A helper thread, so that a rank can wait for shared memory and for the network at once.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace hvd {

// Only one thread at a time may use it. The helper starts at the first use.
class SideThread {
 public:
  using Task = std::function<void()>;

  SideThread() = default;
  SideThread(const SideThread&) = delete;
  SideThread& operator=(const SideThread&) = delete;
  ~SideThread();

  // Runs `there` on the helper thread while the caller runs `here`, and returns when both have
  // ended. Rethrows the exception of `here`, or else that of `there`.
  void run_both(const Task& there, const Task& here);

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  const Task* task_ = nullptr;
  std::exception_ptr thrown_;
  bool is_closing_ = false;
  std::thread thread_;
};

}  // namespace hvd
