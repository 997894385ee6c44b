// Socket addresses, and the functions that open sockets.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/descriptor.h"

namespace hvd {

class Endpoint {
 public:
  // Every IPv4 and IPv6 address of a name or a literal. Throws if there is none.
  static std::vector<Endpoint> resolve(const std::string& host, std::uint16_t port);
  // 127.0.0.1, with no port chosen yet.
  static Endpoint loopback();
  // Every address of this host, IPv4 and, where it exists, IPv6.
  static Endpoint any(std::uint16_t port = 0);
  // A Unix socket in the abstract namespace. It has no file, and disappears with its listener.
  static Endpoint abstract(std::string_view name);
  // The local address of a socket.
  static Endpoint of(const Descriptor& socket);
  // The address that a socket is connected to. Nothing if it is not connected.
  static std::optional<Endpoint> peer_of(int socket);

  // The numeric address, without the port.
  std::string host() const;
  std::uint16_t port() const;
  std::string describe() const;
  // A text that is the same at both ends of a connection, unless the address is translated on the
  // way. An IPv4 address has the same one on an IPv6 socket, and a link-local one has no scope.
  std::string identity() const;

  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&storage_); }
  socklen_t length() const { return length_; }

  // Both return a non-blocking, close-on-exec socket. That of open_socket() is not yet connected.
  Descriptor open_socket() const;
  // Without a port, it takes a free one, within HOROVOD_PORT_RANGE if that is set.
  Descriptor listen() const;

  Endpoint with_port(std::uint16_t port) const;

 private:
  sockaddr_storage storage_{};
  socklen_t length_ = sizeof(storage_);
};

// Two connected, blocking Unix sockets, for a parent and its child.
std::pair<Descriptor, Descriptor> open_socket_pair();

// Holds a free port with a socket that is bound and never listens. Neither the kernel nor listen()
// gives that port to anybody by chance, but a server that asks for it with SO_REUSEADDR, as
// PyTorch's store does, gets it.
struct ReservedPort {
  Descriptor socket;
  Descriptor claim;  // Set for a port of HOROVOD_PORT_RANGE.

  std::uint16_t port() const { return Endpoint::of(socket).port(); }
};
ReservedPort reserve_port();

}  // namespace hvd
