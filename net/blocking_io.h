// Reads and writes on a socket that block the calling thread.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "common/deadline.h"
#include "common/descriptor.h"

namespace hvd {

// These four throw an Error of kind kTransport when `wait_limit` runs out.
// `events` are those of poll(2).
void await_socket(const Descriptor& socket, short events, const WaitLimit& wait_limit);
// Returns false if the peer has closed the connection.
bool send_all(const Descriptor& socket, std::string_view bytes, const WaitLimit& wait_limit);
// Returns between one and `max_size` bytes, or none if the peer has closed the connection.
std::string receive_some(const Descriptor& socket, std::size_t max_size,
                         const WaitLimit& wait_limit);
// Returns fewer than `size` bytes only if the peer has closed the connection.
std::string receive_exactly(const Descriptor& socket, std::size_t size,
                            const WaitLimit& wait_limit);

// Passes a copy of `descriptor` over a Unix socket. If this fails, the receiver finds the socket
// closed and reports that.
void send_descriptor(const Descriptor& socket, int descriptor);
Descriptor receive_descriptor(const Descriptor& socket, const WaitLimit& wait_limit);

}  // namespace hvd
