// Keeps a port free on the first host, for MASTER_PORT.
#pragma once

#include "common/descriptor.h"

namespace hvd::launcher {

// A socket that is bound and never listens. The kernel gives its port to nobody by chance, yet a
// server that asks for it with SO_REUSEADDR, as PyTorch's store does, gets it.
Descriptor reserve_port();

}  // namespace hvd::launcher
