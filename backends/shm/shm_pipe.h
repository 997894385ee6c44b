// Pipes between the ranks of one host, through rings in shared memory.
#pragma once

#include <memory>

#include "backends/interface/group.h"
#include "backends/interface/pipe.h"

namespace hvd {

// Every member of the group that shares a host must make one. Its open() throws if the two ranks
// cannot share memory, and the peer then gets either no pipe or one that ends without a word.
std::unique_ptr<PipeConnector> make_shm_pipe_connector(const Group& group, PipeHandler on_pipe);

}  // namespace hvd
