// The interface for submitting operations and waiting for them, which Engine and PointToPoint
// implement.
#pragma once

#include <string>

#include "common/deadline.h"
#include "runtime/operation.h"

namespace hvd {

// Any thread may call it. Every submitted operation finishes, and only once its buffers are no
// longer in use. After a failure, all later operations fail with the same error.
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
  // Like wait(), but it also returns false once it has set `demanded` to the name of an on-demand
  // operation.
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
