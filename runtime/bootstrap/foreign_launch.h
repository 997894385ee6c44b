// Recognises a process that torchrun, mpirun or srun has started as one of several.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "common/environment.h"

namespace hvd {

enum class MpiFamily : std::uint8_t { kNone, kOpenMpi, kHydra };

struct ForeignLaunch {
  std::string_view launcher;
  int rank = 0;
  int size = 1;
  bool is_on_one_host = false;
  MpiFamily mpi = MpiFamily::kNone;
  // The same on all ranks of this launch, and different for any other. Empty if the launcher has no
  // such id.
  std::string identity;
};

// Launchers nest, as torchrun under srun does, so this finds the innermost.
std::optional<ForeignLaunch> find_foreign_launch(const Environment& environment);

}  // namespace hvd
