#include "launcher/mpi/installed_mpi.h"

#include <fmt/core.h>

#include "launcher/cli/capture.h"
#include "launcher/plan/input_text.h"
#include "launcher/system/spawn.h"

namespace hvd::launcher {

InstalledMpi find_mpi() {
  try {
    const std::string version = capture({"mpirun", "--version"}).output;
    const auto vendor = recognise_mpi(version);
    return {vendor,
            fmt::format("mpirun --version says {}{}", excerpt(trim_blanks(version)),
                        vendor ? "" : ", which is not Open MPI, Spectrum MPI, MPICH or Intel MPI")};
  } catch (const StartError& error) {
    return {.finding = error.what()};
  }
}

}  // namespace hvd::launcher
