#include "launcher/remote/locality.h"

#include <ifaddrs.h>
#include <netinet/in.h>

#include <algorithm>
#include <memory>
#include <string_view>

#include "common/environment.h"
#include "common/error.h"
#include "rendezvous/endpoint.h"
#include "rendezvous/network/interfaces.h"

namespace hvd::launcher {
namespace {

// Without the port. Empty for anything but an IP address.
std::string_view address_bytes(const sockaddr* address) {
  if (address != nullptr && address->sa_family == AF_INET) {
    const in_addr& ip = reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
    return {reinterpret_cast<const char*>(&ip), sizeof(ip)};
  }
  if (address != nullptr && address->sa_family == AF_INET6) {
    const in6_addr& ip = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
    return {reinterpret_cast<const char*>(&ip), sizeof(ip)};
  }
  return {};
}

bool is_own_address(const Endpoint& endpoint) {
  // The loopback interface lists only one of these.
  if (endpoint.host().starts_with("127.")) return true;
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw system_error("list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(first, ::freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (address_bytes(entry->ifa_addr) == address_bytes(endpoint.address())) return true;
  }
  return false;
}

}  // namespace

bool is_this_machine(const std::string& host) {
  // These two names need no DNS, which may be slow or absent.
  const std::string name = to_lower(host);
  if (name == "localhost" || name == to_lower(own_host_name())) return true;
  std::vector<Endpoint> endpoints;
  try {
    endpoints = Endpoint::resolve(host, 0);
  } catch (const Error&) {
    return false;
  }
  return std::ranges::any_of(endpoints, is_own_address);
}

}  // namespace hvd::launcher
