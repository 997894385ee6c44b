// Finds libpmix, whose server Open MPI needs in order to start.
#pragma once

#include <string>

#include "common/environment.h"

namespace hvd::launcher {

// Returns the name to pass to dlopen, or nothing. It does not load the library, which most jobs
// never need.
std::string find_pmix_library(const Environment& environment);

}  // namespace hvd::launcher
