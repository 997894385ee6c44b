// Where operations are submitted and waited for.
#pragma once

#include <string>

#include "common/deadline.h"
#include "runtime/operation.h"

namespace hvd {

// Any thread may call it. Every submitted operation finishes, and only once its buffers are free.
// The first failure sticks.
class OperationQueue {
 public:
  OperationQueue() = default;
  OperationQueue(const OperationQueue&) = delete;
  OperationQueue& operator=(const OperationQueue&) = delete;
  virtual ~OperationQueue() = default;

  // Never waits. If it throws, the operation was not taken.
  virtual void submit(Operation& operation) = 0;
  // Both return whether the operation has finished.
  virtual bool wait(const Operation& operation, Deadline deadline) = 0;
  virtual bool poll(const Operation& operation) = 0;
  // Like wait(), but it may also return false early, with the name of a demanded operation.
  virtual bool wait_or_demand(const Operation& operation, Deadline deadline,
                              std::string* /*demanded*/) {
    return wait(operation, deadline);
  }

  // Blocks until the operation has finished, and throws its error.
  void run(Operation& operation) {
    operation.is_blocking = true;
    submit(operation);
    wait(operation, Deadline::never());
    if (operation.error) throw Error(*operation.error);
  }
};

}  // namespace hvd
