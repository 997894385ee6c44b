// Finished operations, kept for their memory. Allocating it is a third of a small one's cost.
#pragma once

#include <memory>
#include <vector>

#include "runtime/operation.h"

namespace hvd {

// One thread at a time.
class OperationPool {
 public:
  // It is as new, but may still list a tensor in its description.
  std::shared_ptr<Operation> take();
  // It must have finished, and nobody else may have it.
  void give_back(std::shared_ptr<Operation> operation);

 private:
  std::vector<std::shared_ptr<Operation>> spare_;
};

}  // namespace hvd
