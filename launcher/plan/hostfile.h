// Parses lists of hosts from files: the hostfiles of people, Open MPI, MPICH and schedulers, and
// the output of discovery scripts.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "launcher/plan/hosts.h"
#include "launcher/plan/input_text.h"

namespace hvd::launcher {

inline constexpr std::size_t kMaxHostfileBytes = std::size_t{16} << 20;

struct Hostfile {
  std::vector<Host> hosts;
  std::vector<std::string> warnings;
};

// Errors and warnings start with the path and the line.
Hostfile read_hostfile(const std::string& path, const FileReader& read);

}  // namespace hvd::launcher
