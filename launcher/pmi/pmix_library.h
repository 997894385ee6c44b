// Where a host has libpmix, whose server Open MPI starts through.
#pragma once

#include <string>

#include "common/environment.h"

namespace hvd::launcher {

// What to pass to dlopen, or nothing. It is not loaded here, since most jobs never need it.
std::string find_pmix_library(const Environment& environment);

}  // namespace hvd::launcher
