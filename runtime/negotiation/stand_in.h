// A joined rank's part in an allreduce of the others: an input that changes nothing.
#pragma once

#include <cstddef>
#include <vector>

#include "runtime/operation.h"

namespace hvd {

// On the CPU its buffers are null, and the executor makes up their contents bit by bit.
class StandIn {
 public:
  StandIn(std::string encoded, std::uint64_t sequence);

  Operation& operation() { return operation_; }

 private:
  Operation operation_;
  std::vector<std::vector<std::byte>> memory_;
};

}  // namespace hvd
