// Identifies the mpirun on the PATH.
#pragma once

#include <optional>
#include <string>

#include "launcher/mpi/mpirun.h"

namespace hvd::launcher {

struct InstalledMpi {
  std::optional<MpiVendor> vendor;  // Set if --mpi can work.
  std::string finding;
};

InstalledMpi find_mpi();

}  // namespace hvd::launcher
