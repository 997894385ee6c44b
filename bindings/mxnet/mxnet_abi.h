// What the bridge needs of MXNet 1.9.1's binary interface. That release is the last, so it is
// fixed.
#pragma once

#include <cstdint>
#include <stdexcept>

namespace hvd::mxnet {

// mxnet::engine::CallbackOnComplete. It takes a dmlc::Error, which adds nothing to its base.
struct Completion {
  void (*function)(void* engine, void* parameter, const std::runtime_error* error) = nullptr;
  void* engine = nullptr;
  void* parameter = nullptr;
};

struct Context {
  std::int32_t device_type = 0;
  std::int32_t device_index = 0;
};

inline constexpr Context kCpu{1, 0};
// The mxnet::FnProperty of work that does not queue behind computation.
inline constexpr std::int32_t kCpuPrioritized = 3;

// MXEnginePushAsyncND. The engine calls `start` once the arrays are free, unless one of them holds
// an error. It calls `dispose` last, in either case.
using PushAsync = int (*)(void (*start)(void* run_context, void* completion, void* parameter),
                          void* parameter, void (*dispose)(void* parameter), const Context* context,
                          void* const* read, int read_count, void* const* written,
                          int written_count, const std::int32_t* property, int priority,
                          const char* name, bool is_wait);

}  // namespace hvd::mxnet
