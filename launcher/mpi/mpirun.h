// The command line of each kind of mpirun.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "launcher/mpi/invocation.h"

namespace hvd::launcher {

enum class MpiVendor : std::uint8_t { kOpenMpi, kSpectrum, kMpich, kIntel };

// From the output of mpirun --version.
std::optional<MpiVendor> recognise_mpi(std::string_view version);

// Variables travel by name, so no argument holds a value of the environment.
Invocation plan_mpirun(MpiVendor vendor, const Options& options, const Environment& inherited);

}  // namespace hvd::launcher
