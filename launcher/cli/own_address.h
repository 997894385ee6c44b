// The answer of --print-address, for programs that serve a job's ranks, as horovod.run does.
#pragma once

#include <string>

#include "launcher/plan/options.h"

namespace hvd::launcher {

// A comma list, best first. It is 127.0.0.1 if every rank runs on this machine.
std::string own_addresses(const Options& options);

}  // namespace hvd::launcher
