#include "common/error.h"

#include <fmt/core.h>

#include <system_error>

namespace hvd {

Error system_error(std::string_view action, int code) {
  const char* advice = code == EMFILE ? " (out of file descriptors; raise ulimit -n)" : "";
  return {ErrorKind::kSystem,
          fmt::format("cannot {}: {}{}", action, std::generic_category().message(code), advice),
          code};
}

}  // namespace hvd
