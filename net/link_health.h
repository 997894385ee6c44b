// Asks the kernel whether the far end of a TCP connection is still reachable.
//
// The peer's kernel acknowledges packets even while its process is slow or stopped, so only a lost
// host or a cut link goes unanswered. TCP_USER_TIMEOUT is not suitable: it also closes a connection
// whose reader is merely stopped.
#pragma once

#include <netinet/tcp.h>

#include <chrono>
#include <cstddef>

namespace hvd {

// Turns TCP keep-alive probes on or off. These have no effect on other kinds of socket. The kernel
// closes the connection after `count` unanswered probes. The defaults are Linux's.
void probe_when_idle(int socket, std::chrono::seconds idle_time,
                     std::chrono::seconds interval = std::chrono::seconds(75), int count = 9);
void stop_probing(int socket);

// Probes often enough for unanswered_for() to notice a silence of this length.
void keep_probing(int socket, std::chrono::seconds silence_limit);

// The time since the last acknowledgement, if data or probes are unanswered. Otherwise zero.
std::chrono::milliseconds unanswered_for(int socket);

// These two give zeros in a sandbox whose kernel does not tell.
tcp_info tcp_info_of(int socket);
std::size_t unacknowledged_bytes(int socket);

// Makes close() reset the connection, so that the kernel stops retransmitting on it.
void reset_on_close(int socket);

// Whether the peer has closed or reset the connection, even if nobody has read that yet. Its last
// packet counts as an answer, so unanswered_for() is zero from then on.
bool is_closed_by_peer(int socket);

}  // namespace hvd
