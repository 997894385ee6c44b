#include "backends/composed/side_thread.h"

#include <utility>

#include "common/thread.h"

namespace hvd {
namespace {

std::exception_ptr attempt(const SideThread::Task& task) {
  try {
    task();
    return nullptr;
  } catch (const std::exception&) {
    return std::current_exception();
  }
}

}  // namespace

SideThread::~SideThread() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void SideThread::run_both(const Task& there, const Task& here) {
  if (!thread_.joinable()) thread_ = start_thread("hvd-side", [this] { serve(); });
  std::unique_lock lock(mutex_);
  task_ = &there;
  lock.unlock();
  changed_.notify_all();

  const std::exception_ptr thrown_here = attempt(here);
  lock.lock();
  changed_.wait(lock, [this] { return task_ == nullptr; });
  const std::exception_ptr thrown_there = std::exchange(thrown_, nullptr);
  if (thrown_here || thrown_there) std::rethrow_exception(thrown_here ? thrown_here : thrown_there);
}

void SideThread::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return task_ != nullptr || is_closing_; });
    if (is_closing_) return;
    lock.unlock();
    std::exception_ptr thrown = attempt(*task_);
    lock.lock();
    thrown_ = std::move(thrown);
    task_ = nullptr;
    changed_.notify_all();
  }
}

}  // namespace hvd
