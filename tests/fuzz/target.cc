#include "target.h"

#include <cstdio>
#include <cstdlib>

void hvd::fuzz::require(bool holds, const char* property, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: it is not true that %s\n", file, line, property);
  std::abort();
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  hvd::fuzz::try_input({reinterpret_cast<const char*>(data), size});
  return 0;
}
