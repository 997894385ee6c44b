// The simulated CUDA runtime's errors and versions.
#include "runtime.h"

#include <array>
#include <utility>

namespace simgpu::runtime {
namespace {

constexpr int kRuntimeVersion = 13000;

struct Description {
  Error error;
  const char* name;
  const char* words;
};

Description describe(Error error) {
  constexpr std::array<Description, 7> kKnown{
      {{kSuccess, "cudaSuccess", "no error"},
       {kInvalidValue, "cudaErrorInvalidValue", "invalid argument"},
       {kOutOfMemory, "cudaErrorMemoryAllocation", "out of memory"},
       {kNoDevice, "cudaErrorNoDevice", "no CUDA-capable device is detected"},
       {kInvalidDevice, "cudaErrorInvalidDevice", "invalid device ordinal"},
       {kNotReady, "cudaErrorNotReady", "device not ready"},
       {kNotSupported, "cudaErrorNotSupported", "operation not supported"}}};
  for (const Description& known : kKnown) {
    if (known.error == error) return known;
  }
  return {error, "cudaErrorUnknown", "the simulated CUDA runtime lacks this function"};
}

thread_local Error last_error = kSuccess;

}  // namespace

Error call(std::string_view function, const std::function<void(Error&)>& body) {
  Error error = kSuccess;
  if (const Error refusal = enter(function, [&] { body(error); })) error = refusal;
  if (error != kSuccess && error != kNotReady) last_error = error;
  return error;
}

Error call(std::string_view function, const std::function<void()>& body) {
  return call(function, [&](Error&) { body(); });
}

// NOLINTBEGIN(readability-identifier-naming): the runtime's own names.
extern "C" {

SIMGPU_API Error cudaGetLastError() { return std::exchange(last_error, kSuccess); }
SIMGPU_API Error cudaPeekAtLastError() { return last_error; }
SIMGPU_API const char* cudaGetErrorName(Error error) { return describe(error).name; }
SIMGPU_API const char* cudaGetErrorString(Error error) { return describe(error).words; }

SIMGPU_API Error cudaRuntimeGetVersion(int* version) {
  *version = kRuntimeVersion;
  return kSuccess;
}

SIMGPU_API Error cudaDriverGetVersion(int* version) {
  return call(__func__, [&] { *version = static_cast<int>(option("driver_version")); });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace simgpu::runtime
