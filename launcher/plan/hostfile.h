// Parses lists of hosts from files: the hostfiles of people, Open MPI, MPICH and schedulers, and
// the output of discovery scripts.
#pragma once

#include <cstddef>
#include <functional>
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

// Calls `read` for each line that is not blank, and puts the path and the line before its errors.
using LineReader = std::function<void(std::string_view line, int number)>;
void for_each_line(std::string_view bytes, std::string_view path, const LineReader& read);

// Errors and warnings start with the path and the line.
Hostfile read_hostfile(const std::string& path, const FileReader& read);

// Parses the output of a host discovery script, whose lines are those of a hostfile. But it may
// list no host, and a repeated host counts once, with its largest number of slots.
Hostfile parse_discovered_hosts(std::string_view output, int default_slots);

}  // namespace hvd::launcher
