// A second thread for a driver that must wait for shared memory and for the network at once.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace hvd {

// It serves one driver at a time, and starts on first use.
class SideThread {
 public:
  using Task = std::function<void()>;

  SideThread() = default;
  SideThread(const SideThread&) = delete;
  SideThread& operator=(const SideThread&) = delete;
  ~SideThread();

  // Runs `there` on this thread while the caller runs `here`, and returns when both have ended.
  // Then it throws what `here` threw, or else what `there` did.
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
