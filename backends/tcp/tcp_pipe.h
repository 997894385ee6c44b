// Pipes over TCP.
#pragma once

#include <memory>

#include "backends/interface/group.h"
#include "backends/interface/pipe.h"

namespace hvd {

// Every member of the group must make one. The session's health monitor watches its pipes.
std::unique_ptr<PipeConnector> make_tcp_pipe_connector(const Group& group, PipeHandler on_pipe);

}  // namespace hvd
