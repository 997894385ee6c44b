#include "net/link_health.h"

#include <linux/sockios.h>
#include <netinet/in.h>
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

void probe_when_idle(int socket, std::chrono::seconds idle_time, std::chrono::seconds interval,
                     int count) {
  const auto seconds = [](std::chrono::seconds time) {
    return static_cast<int>(std::clamp<std::int64_t>(time.count(), 1, kLongestInterval));
  };
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, seconds(interval));
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, count);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, seconds(idle_time));
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

void stop_probing(int socket) { set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 0); }

void keep_probing(int socket, std::chrono::seconds silence_limit) {
  const std::chrono::seconds interval = silence_limit / kProbesPerLimit;
  // The probes last well past the limit, so they close a connection only in a sandbox without
  // TCP_INFO.
  probe_when_idle(socket, interval, interval, 3 * kProbesPerLimit);
}

std::chrono::milliseconds unanswered_for(int socket) {
  const tcp_info state = tcp_info_of(socket);
  // Probes of a full window are minutes apart, so one unanswered probe may simply still be in
  // flight.
  const bool has_tried = state.tcpi_retransmits > 0 || state.tcpi_probes > 1;
  return std::chrono::milliseconds(has_tried ? state.tcpi_last_ack_recv : 0);
}

tcp_info tcp_info_of(int socket) {
  tcp_info info{};
  socklen_t length = sizeof(info);
  ::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &length);
  return info;
}

std::size_t unacknowledged_bytes(int socket) {
  int count = 0;
  ::ioctl(socket, SIOCOUTQ, &count);
  return count;
}

void reset_on_close(int socket) {
  const linger reset{.l_onoff = 1};
  ::setsockopt(socket, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
}

bool is_closed_by_peer(int socket) {
  pollfd request{.fd = socket, .events = POLLRDHUP};
  return ::poll(&request, 1, 0) > 0;
}

}  // namespace hvd
