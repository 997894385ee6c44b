// A transport for Gloo, on our own links. Only this file and gloo_rounds.h use Gloo.
//
// Gloo's TCP transport opens its own sockets. Those admit any caller, ignore the port range, and
// cannot resume after an outage. So we implement the interface that Gloo has for its transports.
#pragma once

#include <memory>
#include <vector>

#include "backends/tcp/mesh.h"

namespace gloo {
class Context;
}

namespace hvd {

// The context reaches `peers`, to which the mesh must have links. It has only unbound buffers. A
// wait on one returns false if the mesh is woken or the timeout passes, and can then be resumed.
std::shared_ptr<gloo::Context> make_gloo_context(Mesh& mesh, std::vector<int> peers);

}  // namespace hvd
