#include "backends/gpu/nccl_api.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include "common/error.h"

namespace hvd::nccl {
namespace {

template <typename Function>
void resolve(Function& function, void* library, const char* symbol, bool is_due) {
  if (!is_due) return;
  function = reinterpret_cast<Function>(::dlsym(library, symbol));
  if (function == nullptr) throw Error(ErrorKind::kSystem, fmt::format("it lacks {}", symbol));
}

}  // namespace

Api Api::load(void* library, int version) {
  Api api{.version = version};
#define HVD_RESOLVE(member, symbol, result, parameters, since) \
  resolve(api.member, library, #symbol, version >= (since));
  HVD_NCCL_FUNCTIONS(HVD_RESOLVE)
#undef HVD_RESOLVE
  return api;
}

std::string Api::describe(Result result) const {
  const char* account = get_last_error == nullptr ? nullptr : get_last_error(nullptr);
  const bool has_account = account != nullptr && *account != '\0';
  return fmt::format("{}{}{}", get_error_string(result), has_account ? ": " : "",
                     has_account ? account : ". NCCL_DEBUG=WARN shows more");
}

}  // namespace hvd::nccl
