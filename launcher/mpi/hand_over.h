// --mpi and --jsrun: replaces this process with mpirun or jsrun.
#pragma once

#include <string>

#include "launcher/plan/options.h"

namespace hvd::launcher {

// The command line that hand_over() would run, as shell text.
std::string describe_hand_over(const Options& options);

// Does not return, but may throw.
[[noreturn]] void hand_over(const Options& options);

}  // namespace hvd::launcher
