// Finds the libhvd that was installed together with this executable. It never loads it.
#pragma once

#include <filesystem>
#include <string>

#include "common/environment.h"

namespace hvd::launcher {

// The full path of the library that CMake or pip has put beside `executable`, or nothing.
std::string find_library_beside(const std::filesystem::path& executable);
std::string find_own_library();

// Sets HOROVOD_LIBRARY for bindings that open the library by its path, unless the user has set it.
void announce_own_library(Environment::Variables& variables);

}  // namespace hvd::launcher
