#include "net/link_health.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdint>

namespace hvd {
namespace {

constexpr int kProbesPerLimit = 8;
constexpr std::int64_t kLongestInterval = 32767;  // The kernel's own limit, in seconds.

void set_option(int socket, int level, int name, int value) {
  ::setsockopt(socket, level, name, &value, sizeof(value));
}

}  // namespace

void probe_when_idle(int socket, std::chrono::seconds idle_time) {
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, static_cast<int>(idle_time.count()));
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

void stop_probing(int socket) { set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 0); }

void keep_probing(int socket, std::chrono::seconds silence_limit) {
  const auto interval = static_cast<int>(
      std::clamp<std::int64_t>(silence_limit.count() / kProbesPerLimit, 1, kLongestInterval));
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, interval);
  // The probes last well past the limit, so they close a connection only in a sandbox without
  // TCP_INFO.
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, 3 * kProbesPerLimit);
  probe_when_idle(socket, std::chrono::seconds(interval));
}

std::chrono::milliseconds unanswered_for(int socket) {
  tcp_info state{};
  socklen_t length = sizeof(state);
  if (::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &state, &length) != 0) return {};
  // Probes of a full window are minutes apart, so one unanswered probe may simply still be in
  // flight.
  const bool has_tried = state.tcpi_retransmits > 0 || state.tcpi_probes > 1;
  return std::chrono::milliseconds(has_tried ? state.tcpi_last_ack_recv : 0);
}

bool has_unacknowledged_bytes(int socket) {
  int count = 0;
  return ::ioctl(socket, SIOCOUTQ, &count) == 0 && count > 0;
}

bool is_closed_by_peer(int socket) {
  pollfd request{.fd = socket, .events = POLLRDHUP};
  return ::poll(&request, 1, 0) > 0;
}

}  // namespace hvd
