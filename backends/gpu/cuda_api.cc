#include "backends/gpu/cuda_api.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include "common/error.h"

namespace hvd::cuda {
namespace {

Error no_gpu(const std::string& reason) {
  return {ErrorKind::kInvalidArgument, "this machine has no usable GPU: " + reason};
}

}  // namespace

// The library is never closed: it has threads of its own.
Api Api::load(const std::string& library) {
  void* handle = ::dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) throw no_gpu(::dlerror());  // NOLINT(concurrency-mt-unsafe)
  Api api;
  const char* missing = nullptr;
#define HVD_RESOLVE(member, symbol, parameters)                                  \
  api.member = reinterpret_cast<decltype(api.member)>(::dlsym(handle, #symbol)); \
  missing = api.member == nullptr ? #symbol : missing;
  HVD_CUDA_FUNCTIONS(HVD_RESOLVE)
#undef HVD_RESOLVE
  if (api.init == nullptr || api.get_version == nullptr) throw no_gpu(library + " is no driver");

  const Result started = api.init(0);
  if (started == kStubLibrary) {
    throw no_gpu(library +
                 " is a stub for linking, and no driver. Take its folder off LD_LIBRARY_PATH");
  }
  try {
    api.check(started, "start the CUDA driver");
  } catch (const Error& error) {
    throw no_gpu(error.what());
  }
  int version = 0;
  api.check(api.get_version(&version), "read the CUDA driver's version");
  if (version < kOldestDriver) {
    throw no_gpu(fmt::format("its driver is for CUDA {}.{}, and 11.3 is the oldest that works",
                             version / 1000, version % 1000 / 10));
  }
  if (missing != nullptr) throw no_gpu(fmt::format("{} lacks {}", library, missing));
  if (version >= kFirstDriverWithContextEvents) {
    api.record_context =
        reinterpret_cast<decltype(api.record_context)>(::dlsym(handle, "cuCtxRecordEvent"));
  }
  return api;
}

void Api::check(Result result, std::string_view action) const {
  if (result == kSuccess) return;
  const char* text = nullptr;
  if (get_error_string != nullptr) get_error_string(result, &text);
  throw Error(ErrorKind::kSystem, fmt::format("cannot {}: CUDA error {}, {}", action, result,
                                              text == nullptr ? "which has no name" : text));
}

}  // namespace hvd::cuda
