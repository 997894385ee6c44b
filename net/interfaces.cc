#include "net/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <filesystem>
#include <fstream>
#include <memory>
#include <tuple>

#include "common/environment.h"
#include "common/error.h"
#include "net/endpoint.h"

namespace hvd {
namespace {

// Empty unless it is an IP address that other hosts can use, which excludes link-local ones.
std::string portable_address(const sockaddr* address) {
  if (address == nullptr) return {};
  socklen_t length = sizeof(sockaddr_in);
  if (address->sa_family == AF_INET6) {
    length = sizeof(sockaddr_in6);
    if (reinterpret_cast<const sockaddr_in6*>(address)->sin6_scope_id != 0) return {};
  } else if (address->sa_family != AF_INET) {
    return {};
  }
  std::array<char, NI_MAXHOST> text{};
  ::getnameinfo(address, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

int claimed_megabits(const std::string& name) {
  // An alias such as eth0:1 has the speed of eth0.
  std::ifstream file(std::filesystem::path("/sys/class/net") / name.substr(0, name.find(':')) /
                     "speed");
  int megabits = 0;
  file >> megabits;
  return std::max(megabits, 0);
}

}  // namespace

std::string own_host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  if (::gethostname(name.data(), name.size() - 1) != 0) throw system_error("read the host name");
  return name.data();
}

bool is_loopback(std::string_view address) {
  return address.starts_with("127.") || address == "::1";
}

static std::vector<Interface> interfaces_that_are(bool up) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw system_error("list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(first, ::freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    std::string address = portable_address(entry->ifa_addr);
    if (((entry->ifa_flags & IFF_UP) != 0) != up || address.empty() || is_loopback(address))
      continue;
    interfaces.push_back({entry->ifa_name, std::move(address), claimed_megabits(entry->ifa_name)});
  }
  std::stable_sort(interfaces.begin(), interfaces.end(), [](const auto& a, const auto& b) {
    return std::tuple(-a.megabits, a.is_ipv6()) < std::tuple(-b.megabits, b.is_ipv6());
  });
  return interfaces;
}

std::vector<Interface> list_interfaces() { return interfaces_that_are(/*up=*/true); }

std::vector<Interface> list_down_interfaces() { return interfaces_that_are(/*up=*/false); }

std::vector<std::string> list_addresses(const std::vector<std::string>& preferred) {
  std::vector<Interface> interfaces = list_interfaces();
  std::stable_partition(interfaces.begin(), interfaces.end(), [&](const Interface& interface) {
    return std::find(preferred.begin(), preferred.end(), interface.name) != preferred.end();
  });
  std::vector<std::string> addresses;
  addresses.reserve(interfaces.size());
  for (Interface& interface : interfaces) addresses.push_back(std::move(interface.address));
  if (addresses.empty()) addresses.emplace_back("127.0.0.1");
  for (Interface& down : list_down_interfaces()) addresses.push_back(std::move(down.address));
  return addresses;
}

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

}  // namespace hvd
