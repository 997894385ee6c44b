// An error that one thread raises and others check cheaply. Only the first error is kept.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "common/error.h"

namespace hvd {

class FirstError {
 public:
  void raise(const Error& error) {
    const std::scoped_lock lock(mutex_);
    if (error_) return;
    error_ = error;
    is_raised_ = true;
  }

  bool is_raised() const { return is_raised_; }

  void throw_if_raised() const {
    if (is_raised_ && error_) throw Error(*error_);
  }

 private:
  std::mutex mutex_;
  std::optional<Error> error_;  // Constant once is_raised_ is set.
  std::atomic<bool> is_raised_ = false;
};

}  // namespace hvd
