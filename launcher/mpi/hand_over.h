// --mpi and --jsrun: this process becomes the other launcher.
#pragma once

#include <string>

#include "launcher/plan/options.h"

namespace hvd::launcher {

// The command line that hand_over() would run, as shell text.
std::string describe_hand_over(const Options& options);

// Returns only by throwing.
[[noreturn]] void hand_over(const Options& options);

}  // namespace hvd::launcher
