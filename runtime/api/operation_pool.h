// Reuses finished operations, since allocating one is a third of the cost of a small operation.
#pragma once

#include <memory>
#include <vector>

#include "runtime/operation.h"

namespace hvd {

// Not thread-safe.
class OperationPool {
 public:
  // Returns a reset operation, whose description may still list one tensor.
  std::shared_ptr<Operation> take();
  // The operation must have finished, and have no other owner.
  void give_back(std::shared_ptr<Operation> operation);

 private:
  std::vector<std::shared_ptr<Operation>> spare_;
};

}  // namespace hvd
