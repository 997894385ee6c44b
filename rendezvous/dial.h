// The calling side of a Gate: connects, and proves the job's secret.
#pragma once

#include "common/descriptor.h"
#include "common/patience.h"
#include "rendezvous/endpoint.h"
#include "rendezvous/secret.h"

namespace hvd {

// Blocks until both ends are authenticated, and returns the non-blocking socket.
Descriptor dial(const Endpoint& endpoint, const Secret& secret, const Patience& patience);

// Connects a non-blocking socket, and returns 0 or else the errno. Throws when patience runs out.
int try_connect(const Descriptor& socket, const Endpoint& endpoint, const Patience& patience);

// Blocks until `socket` has one of the poll(2) `events`. Throws when patience runs out.
void await_socket(const Descriptor& socket, short events, const Patience& patience);

}  // namespace hvd
