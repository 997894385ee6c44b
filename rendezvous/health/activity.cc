#include "rendezvous/health/activity.h"

#include <fmt/core.h>

namespace hvd {

std::string Wait::describe() const {
  if (!name.empty()) return fmt::format("{} '{}'", kind, name);
  return number == 0 ? kind : fmt::format("{} (unnamed operation {})", kind, number);
}

}  // namespace hvd
