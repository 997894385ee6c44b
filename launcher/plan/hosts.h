// Host lists, as people write them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hvd::launcher {

// Hosts are told apart by their names as typed, so one machine can stand in for several.
struct Host {
  std::string name;
  int slots = 1;
  std::string user;  // To log in as. Empty: whom the remote shell chooses.

  bool operator==(const Host&) const = default;
};

// Reads "a:2,b,[::1]:4". A bare name has one slot, and a repeated name adds to its first entry.
std::vector<Host> parse_host_list(std::string_view list);

}  // namespace hvd::launcher
