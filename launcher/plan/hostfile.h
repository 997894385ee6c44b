// Parses lists of hosts from files: the hostfiles of people, Open MPI, MPICH and schedulers, and
// the output of discovery scripts.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/plan/hosts.h"
#include "launcher/system/text.h"

namespace hvd::launcher {

inline constexpr std::size_t kMaxHostfileBytes = std::size_t{16} << 20;

struct Hostfile {
  std::vector<Host> hosts;
  std::vector<std::string> warnings;
};

// Errors and warnings start with the path and the line.
Hostfile read_hostfile(const std::string& path, const FileReader& read);

// Parses the output of a host discovery script.
// Each line is HOST or HOST:SLOTS. A repeated host counts once, with its largest number of slots.
// Throws if any line is malformed, since the list may then be incomplete.
std::vector<Host> parse_discovered_hosts(std::string_view output, int default_slots);

}  // namespace hvd::launcher
