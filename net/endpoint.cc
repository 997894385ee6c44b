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
#include <random>

#include "common/error.h"
#include "common/variables.h"
#include "net/interfaces.h"
#include "net/port_range.h"

namespace hvd {
namespace {

void set_option(const Descriptor& socket, int level, int option, int value) {
  ::setsockopt(socket.get(), level, option, &value, sizeof(value));
}

bool bind_to(const Descriptor& socket, const Endpoint& endpoint) {
  return ::bind(socket.get(), endpoint.address(), endpoint.length()) == 0;
}

// With SO_REUSEADDR, a port is free although connections of an earlier job linger on it.
Descriptor open_server_socket(const Endpoint& endpoint) {
  Descriptor socket = endpoint.open_socket();
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (endpoint.address()->sa_family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  return socket;
}

// SO_REUSEADDR would also let us take a port that another of our processes has only reserved. So
// whoever binds a port of the range first claims it, by a Unix socket that is named after it.
// The search starts at random, since a host's ranks all search at the same time.
ReservedPort bind_within(const PortRange& range, const Endpoint& place, bool should_listen) {
  const auto offset = static_cast<int>(std::random_device()() % range.size());
  int code = EADDRINUSE;
  for (int step = 0; step < range.size(); ++step) {
    const auto port = static_cast<std::uint16_t>(range.low + (offset + step) % range.size());
    const Endpoint name = Endpoint::abstract(fmt::format("hvd-port-{}", port));
    ReservedPort taken{open_server_socket(place), name.open_socket()};
    if (bind_to(taken.claim, name) && bind_to(taken.socket, place.with_port(port)) &&
        (!should_listen || ::listen(taken.socket.get(), SOMAXCONN) == 0)) {
      return taken;
    }
    if (errno != EADDRINUSE) code = errno;
  }
  const std::string action =
      fmt::format("listen on any port of {} on {}", range.text(), own_host_name());
  throw Error(ErrorKind::kSystem,
              fmt::format("{}. Give --port-range or {} more ports that are free",
                          system_error(action, code).what(), variables::kPortRange));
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

Endpoint Endpoint::with_port(std::uint16_t port) const {
  Endpoint endpoint = *this;
  const std::uint16_t digits = htons(port);
  std::memcpy(reinterpret_cast<char*>(&endpoint.storage_) + offsetof(sockaddr_in, sin_port),
              &digits, sizeof(digits));
  return endpoint;
}

Descriptor Endpoint::listen() const {
  if (storage_.ss_family != AF_UNIX && port() == 0) {
    if (const auto range = PortRange::read(Environment::current())) {
      return bind_within(*range, *this, /*should_listen=*/true).socket;
    }
  }
  Descriptor socket = open_server_socket(*this);
  if (!bind_to(socket, *this) || ::listen(socket.get(), SOMAXCONN) != 0) {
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

ReservedPort reserve_port() {
  const Endpoint any = Endpoint::any();
  if (const auto range = PortRange::read(Environment::current())) {
    return bind_within(*range, any, /*should_listen=*/false);
  }
  Descriptor socket = any.open_socket();
  if (!bind_to(socket, any)) throw system_error("reserve a port for MASTER_PORT");
  // Set the option after binding, or the kernel may pick a port that another job has reserved.
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  return {std::move(socket)};
}

}  // namespace hvd
