#include "net/endpoint.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "common/error.h"

namespace hvd {
namespace {

void set_option(const Descriptor& socket, int level, int option, int value) {
  ::setsockopt(socket.get(), level, option, &value, sizeof(value));
}

}  // namespace

std::vector<Endpoint> Endpoint::resolve(const std::string& host, std::uint16_t port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int code = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    throw Error(ErrorKind::kSystem,
                fmt::format("cannot resolve '{}': {}", host, ::gai_strerror(code)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);
  std::vector<Endpoint> endpoints;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    Endpoint& endpoint = endpoints.emplace_back();
    std::memcpy(&endpoint.storage_, entry->ai_addr, entry->ai_addrlen);
    endpoint.length_ = entry->ai_addrlen;
  }
  return endpoints;
}

Endpoint Endpoint::loopback() { return resolve("127.0.0.1", 0).front(); }

Endpoint Endpoint::any(std::uint16_t port) {
  const Descriptor trial(::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return resolve(trial ? "::" : "0.0.0.0", port).front();
}

Endpoint Endpoint::abstract(std::string_view name) {
  Endpoint endpoint;
  sockaddr_un address{.sun_family = AF_UNIX};
  const std::size_t copied = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  std::memcpy(&endpoint.storage_, &address, sizeof(address));
  endpoint.length_ = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied);
  return endpoint;
}

Endpoint Endpoint::of(const Descriptor& socket) {
  Endpoint endpoint;
  if (::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&endpoint.storage_),
                    &endpoint.length_) != 0) {
    throw system_error("read a socket's address");
  }
  return endpoint;
}

std::optional<Endpoint> Endpoint::peer_of(int socket) {
  Endpoint endpoint;
  auto* const address = reinterpret_cast<sockaddr*>(&endpoint.storage_);
  if (::getpeername(socket, address, &endpoint.length_) != 0) return std::nullopt;
  return endpoint;
}

std::string Endpoint::host() const {
  std::array<char, NI_MAXHOST> text{};
  ::getnameinfo(address(), length_, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

std::uint16_t Endpoint::port() const {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  sockaddr_in address{};
  std::memcpy(&address, &storage_, sizeof(address));
  return ntohs(address.sin_port);
}

std::string Endpoint::describe() const {
  if (storage_.ss_family == AF_UNIX) return "an abstract Unix socket";
  if (storage_.ss_family == AF_INET6) return fmt::format("[{}]:{}", host(), port());
  return fmt::format("{}:{}", host(), port());
}

std::string Endpoint::identity() const {
  if (storage_.ss_family == AF_UNIX) {
    const std::string_view bytes(reinterpret_cast<const char*>(&storage_), length_);
    return fmt::format("@{}",
                       bytes.substr(std::min(bytes.size(), offsetof(sockaddr_un, sun_path) + 1)));
  }
  constexpr std::string_view kMappedPrefix = "::ffff:";
  std::string address = host();
  if (address.starts_with(kMappedPrefix)) address.erase(0, kMappedPrefix.size());
  return fmt::format("{} port {}", address.substr(0, address.find('%')), port());
}

Descriptor Endpoint::open_socket() const {
  Descriptor socket = Descriptor::checked(
      ::socket(storage_.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "open a socket");
  // Accepted sockets inherit this from their listener.
  if (storage_.ss_family != AF_UNIX) set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  return socket;
}

Descriptor Endpoint::listen() const {
  Descriptor socket = open_socket();
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (storage_.ss_family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (::bind(socket.get(), address(), length_) != 0 || ::listen(socket.get(), SOMAXCONN) != 0) {
    const int code = errno;
    throw system_error("listen on " + describe(), code);
  }
  return socket;
}

std::pair<Descriptor, Descriptor> open_socket_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw system_error("open a pair of sockets");
  }
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

Descriptor reserve_port() {
  const Endpoint any = Endpoint::any();
  Descriptor socket = any.open_socket();
  const int on = 1;
  // Set the option after binding, or the kernel may pick a port that another job has reserved.
  if (::bind(socket.get(), any.address(), any.length()) != 0 ||
      ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0) {
    throw system_error("reserve a port for MASTER_PORT");
  }
  return socket;
}

}  // namespace hvd
