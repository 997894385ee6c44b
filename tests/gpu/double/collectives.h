// NCCL's operations, as steps of a stream.
//
// No rank gets past an operation before all that take part have reached it, and a send waits for
// its receive. Real NCCL is sometimes more lenient, but never promises to be.
#pragma once

#include "communicator.h"
#include "memory.h"

namespace simgpu {

struct Call {
  Signature signature;  // For a send or a receive, the root is the peer.
  Address input = 0;
  Address output = 0;
  std::shared_ptr<Communicator> communicator;
  Stream* stream = nullptr;
};

std::string_view name_of(Kind kind);
// Refuses bad arguments and buffers.
void check_call(const Call& call);
// Queues calls that share a communicator as one step, in which they all proceed together.
void launch_group(const std::vector<Call>& calls);

}  // namespace simgpu
