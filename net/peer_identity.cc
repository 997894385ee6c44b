#include "net/peer_identity.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

namespace hvd {

// SO_PEERCRED serves only Unix sockets, and /proc/net/tcp is slow on a large machine.
std::optional<uid_t> peer_user(const Descriptor& socket) {
  sockaddr_in near{};
  sockaddr_in far{};
  socklen_t length = sizeof(sockaddr_in);
  if (::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&near), &length) != 0 ||
      ::getpeername(socket.get(), reinterpret_cast<sockaddr*>(&far), &length) != 0) {
    return std::nullopt;
  }
  const struct {
    nlmsghdr header;
    inet_diag_req_v2 request;
  } question{.header = {.nlmsg_len = sizeof(question),
                        .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                        .nlmsg_flags = NLM_F_REQUEST},
             .request = {.sdiag_family = AF_INET,
                         .sdiag_protocol = IPPROTO_TCP,
                         .id = {.idiag_sport = far.sin_port,
                                .idiag_dport = near.sin_port,
                                .idiag_src = {far.sin_addr.s_addr},
                                .idiag_dst = {near.sin_addr.s_addr},
                                .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}}};
  struct {
    nlmsghdr header;
    inet_diag_msg socket;
  } answer{};
  const Descriptor kernel(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  if (::send(kernel.get(), &question, sizeof(question), 0) < 0 ||
      ::recv(kernel.get(), &answer, sizeof(answer), MSG_DONTWAIT) != sizeof(answer) ||
      answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return std::nullopt;
  }
  return answer.socket.idiag_uid;
}

std::optional<int> own_process_at(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) return std::nullopt;
  return peer.uid == ::geteuid() ? std::optional(peer.pid) : std::nullopt;
}

}  // namespace hvd
