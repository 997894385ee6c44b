// This host's name and network interfaces.
#pragma once

#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace hvd {

// One address of one interface.
struct Interface {
  std::string name;
  std::string address;
  int megabits = 0;  // The speed that its driver claims; 0 if unknown.

  bool is_ipv6() const { return address.find(':') != std::string::npos; }
};

inline auto fields_of(Interface& it) { return std::tie(it.name, it.address, it.megabits); }

std::string own_host_name();

// Takes a numeric address.
bool is_loopback(std::string_view address);

// The addresses at which other hosts might reach this one: up, and neither loopback nor link-local.
// The fastest come first, and among equals IPv4.
std::vector<Interface> list_interfaces();
// The same for the interfaces that are down, as in an outage.
std::vector<Interface> list_down_interfaces();

// The addresses alone, those on `preferred` interfaces first, and those that are down last. A host
// with no interface that is up has 127.0.0.1 in their place.
std::vector<std::string> list_addresses(const std::vector<std::string>& preferred = {});

// Whether a host name means this machine. It may query DNS. An unknown name, such as an ssh alias,
// does not.
bool is_this_machine(const std::string& host);

}  // namespace hvd
