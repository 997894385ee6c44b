// Whole runtimes as threads of the test, and operations that own their data.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "runtime/api/runtime.h"
#include "support/local_job.h"

namespace hvd::testing {

using Values = std::vector<std::int32_t>;

struct Setup {
  Tuning tuning;
  bool spans_hosts = false;  // Rank 0 then has a host of its own.
};

Settings settings_for(const LocalJob& job, int rank, int size, const Setup& setup);

// Makes the calling test run on each kind of backend.
Setup any_backend();

// Gives each of `size` threads a runtime, and shuts it down after `body`.
void run_job(int size, const Setup& setup, const std::function<void(Runtime&, int rank)>& body);

// An operation on one int32 tensor of one dimension.
class Exchange {
 public:
  Exchange(Runtime& runtime, Collective kind, const std::string& name, Values input);
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  // Waits, so that the engine is never left with freed buffers.
  ~Exchange();

  // Modify the operation only before start().
  Operation& operation() { return operation_; }

  // Submits the operation to `queue` instead of the global process set's queue.
  Exchange& in(OperationQueue& queue) {
    queue_ = &queue;
    return *this;
  }
  Exchange& start();
  bool wait(Deadline deadline) { return queue_->wait(operation_, deadline); }
  bool poll() { return queue_->poll(operation_); }
  // Starts the operation as a blocking call if it has not started, waits, and throws its error.
  const Values& result();

 private:
  OperationQueue* queue_;
  Values input_;
  Values output_;
  Operation operation_;
  bool is_started_ = false;
};

// A blocking allreduce of one number.
std::int32_t sum(Runtime& runtime, std::int32_t value, const std::string& name = "");

// Throws unless `action` throws an Error of this kind whose message holds `words`.
void expect_error(const std::function<void()>& action, ErrorKind kind, std::string_view words);

}  // namespace hvd::testing
