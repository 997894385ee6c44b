#include "completions.h"

#include <pthread.h>

#include <csignal>
#include <memory>
#include <thread>

#include "call.h"

namespace hvd::tf {

Completions& Completions::instance() {
  static auto* const completions = new Completions;
  return *completions;
}

Completions::Completions() {
  std::thread([this] { run(); }).detach();
}

void Completions::add(Call* call) noexcept {
  {
    const std::scoped_lock lock(mutex_);
    *end_ = call;
    end_ = &call->next;
  }
  added_.notify_one();
}

void Completions::run() {
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  ::pthread_setname_np(::pthread_self(), "hvd-tensorflow");
  while (true) Call::collect(std::unique_ptr<Call>(take()));
}

Call* Completions::take() {
  std::unique_lock lock(mutex_);
  added_.wait(lock, [this] { return first_ != nullptr; });
  Call* call = first_;
  first_ = call->next;
  if (first_ == nullptr) end_ = &first_;
  return call;
}

}  // namespace hvd::tf
