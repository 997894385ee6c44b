// Recognises a process that another launcher, such as srun or mpirun, has started as one of
// several.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "common/environment.h"

namespace hvd {

// With this variable, init ignores every other launcher.
inline constexpr std::string_view kAdviceToRunAlone = "To run alone, set HOROVOD_RANK=0";

// How the launcher can carry a message between its ranks.
enum class Exchange : std::uint8_t { kNone, kOpenMpi, kPmi };

struct ForeignLaunch {
  std::string_view launcher;
  int rank = 0;
  int size = 1;
  bool is_on_one_host = false;
  Exchange exchange = Exchange::kNone;
  // The same on all ranks of this launch, and different for any other. Empty if the launcher has no
  // such id.
  std::string identity;
};

// Launchers nest, as torchrun under srun does, so this finds the innermost. Throws an Error of kind
// kInvalidArgument if this process is one of several, but its rank or their number is unknown.
std::optional<ForeignLaunch> find_foreign_launch(const Environment& environment);

}  // namespace hvd
