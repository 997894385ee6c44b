// The input that a rank in join() contributes to the other ranks' allreduce: the neutral element.
#pragma once

#include <cstddef>
#include <vector>

#include "runtime/operation.h"

namespace hvd {

// On the CPU its buffers are null, and the executor generates their contents window by window.
class StandIn {
 public:
  StandIn(std::string encoded, std::uint64_t sequence);

  Operation& operation() { return operation_; }

 private:
  Operation operation_;
  std::vector<std::vector<std::byte>> memory_;
};

}  // namespace hvd
