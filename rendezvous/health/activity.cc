#include "rendezvous/health/activity.h"

#include <fmt/core.h>

namespace hvd {

std::string Wait::describe() const {
  const char* place = stage == Stage::kOnHost ? "" : " on the GPU";
  if (!name.empty()) return fmt::format("{} '{}'{}", kind, name, place);
  return number == 0 ? kind : fmt::format("{} (unnamed operation {}){}", kind, number, place);
}

}  // namespace hvd
