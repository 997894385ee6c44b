// Builds the command line for each kind of mpirun.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "launcher/mpi/invocation.h"

namespace hvd::launcher {

enum class MpiVendor : std::uint8_t { kOpenMpi, kSpectrum, kMpich, kIntel };

// `version` is the output of mpirun --version.
std::optional<MpiVendor> recognise_mpi(std::string_view version);

// Variables are forwarded by name, so their values never appear in the arguments.
Invocation plan_mpirun(MpiVendor vendor, const Options& options, const Environment& inherited);

}  // namespace hvd::launcher
