#include "runtime/api/last_error.h"

#include <pthread.h>

#include <cstdlib>
#include <cstring>
#include <optional>

namespace hvd {
namespace {

thread_local const char* current = "";

// This key owns the copy that `current` points to. Its destructor runs when a thread ends, but not
// at exit.
const std::optional<pthread_key_t>& owner() {
  static const auto key = []() -> std::optional<pthread_key_t> {
    pthread_key_t created{};
    const auto release = [](void* text) {
      current = "";
      std::free(text);
    };
    return ::pthread_key_create(&created, release) == 0 ? std::optional(created) : std::nullopt;
  }();
  return key;
}

}  // namespace

void set_last_error(const char* message) noexcept {
  current = "out of memory";
  if (!owner()) return;
  void* previous = ::pthread_getspecific(*owner());
  char* copy = ::strdup(message);
  if (copy == nullptr || ::pthread_setspecific(*owner(), copy) != 0) return std::free(copy);
  std::free(previous);
  current = copy;
}

const char* last_error() noexcept { return current; }

}  // namespace hvd
