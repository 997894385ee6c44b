// The functions of the CUDA driver that we call, as a table that is filled at run time.
//
// The types are declared here, so that building needs no toolkit. A test compares them with cuda.h.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

// NOLINTBEGIN(readability-identifier-naming): these are the driver's own opaque types.
struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;
// NOLINTEND(readability-identifier-naming)

namespace hvd::cuda {

using Result = int;
using Device = int;
using Address = unsigned long long;
using Context = CUctx_st*;
using Event = CUevent_st*;
using Function = CUfunc_st*;
using Module = CUmod_st*;
using Stream = CUstream_st*;

inline constexpr int kOldestDriver = 11030;
inline constexpr int kFirstDriverWithContextEvents = 12050;

inline constexpr Result kSuccess = 0;
inline constexpr Result kStubLibrary = 34;
inline constexpr Result kNotReady = 600;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr unsigned kEventBlockingSync = 1;
inline constexpr unsigned kEventDisableTiming = 2;
inline constexpr int kAttributeMemoryPools = 115;
inline constexpr int kPointerDeviceIndex = 9;
inline constexpr int kNotCapturing = 0;
inline constexpr int kCaptureModeRelaxed = 2;

// X(member, symbol, parameters). Each is in every driver from kOldestDriver on.
#define HVD_CUDA_FUNCTIONS(X)                                                                \
  X(init, cuInit, (unsigned))                                                                \
  X(get_version, cuDriverGetVersion, (int*))                                                 \
  X(get_error_string, cuGetErrorString, (Result, const char**))                              \
  X(count_devices, cuDeviceGetCount, (int*))                                                 \
  X(get_device, cuDeviceGet, (Device*, int))                                                 \
  X(get_attribute, cuDeviceGetAttribute, (int*, int, Device))                                \
  X(get_bus_id, cuDeviceGetPCIBusId, (char*, int, Device))                                   \
  X(retain_context, cuDevicePrimaryCtxRetain, (Context*, Device))                            \
  X(release_context, cuDevicePrimaryCtxRelease_v2, (Device))                                 \
  X(push_context, cuCtxPushCurrent_v2, (Context))                                            \
  X(pop_context, cuCtxPopCurrent_v2, (Context*))                                             \
  X(synchronize_context, cuCtxSynchronize, ())                                               \
  X(get_pointer_attribute, cuPointerGetAttribute, (void*, int, Address))                     \
  X(get_priority_range, cuCtxGetStreamPriorityRange, (int*, int*))                           \
  X(create_stream, cuStreamCreateWithPriority, (Stream*, unsigned, int))                     \
  X(destroy_stream, cuStreamDestroy_v2, (Stream))                                            \
  X(is_capturing, cuStreamIsCapturing, (Stream, int*))                                       \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, (int*))                        \
  X(wait_for_event, cuStreamWaitEvent, (Stream, Event, unsigned))                            \
  X(create_event, cuEventCreate, (Event*, unsigned))                                         \
  X(record_event, cuEventRecord, (Event, Stream))                                            \
  X(query_event, cuEventQuery, (Event))                                                      \
  X(synchronize_event, cuEventSynchronize, (Event))                                          \
  X(destroy_event, cuEventDestroy_v2, (Event))                                               \
  X(allocate, cuMemAlloc_v2, (Address*, std::size_t))                                        \
  X(free, cuMemFree_v2, (Address))                                                           \
  X(allocate_async, cuMemAllocAsync, (Address*, std::size_t, Stream))                        \
  X(free_async, cuMemFreeAsync, (Address, Stream))                                           \
  X(allocate_pinned, cuMemHostAlloc, (void**, std::size_t, unsigned))                        \
  X(free_pinned, cuMemFreeHost, (void*))                                                     \
  X(upload, cuMemcpyHtoDAsync_v2, (Address, const void*, std::size_t, Stream))               \
  X(download, cuMemcpyDtoHAsync_v2, (void*, Address, std::size_t, Stream))                   \
  X(copy, cuMemcpyDtoDAsync_v2, (Address, Address, std::size_t, Stream))                     \
  X(fill, cuMemsetD8Async, (Address, unsigned char, std::size_t, Stream))                    \
  X(load_module, cuModuleLoadData, (Module*, const void*))                                   \
  X(get_function, cuModuleGetFunction, (Function*, Module, const char*))                     \
  X(launch, cuLaunchKernel,                                                                  \
    (Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream, \
     void**, void**))

struct Api {
  // Throws an Error that says why this machine has no usable GPU. `library` is a name or a path.
  static Api load(const std::string& library);

  // Throws an Error that reads "cannot <action>: <the driver's text>".
  void check(Result result, std::string_view action) const;

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define HVD_MEMBER(member, symbol, parameters) Result(*member) parameters = nullptr;
  HVD_CUDA_FUNCTIONS(HVD_MEMBER)
#undef HVD_MEMBER
  // cuCtxRecordEvent. Null before kFirstDriverWithContextEvents.
  Result (*record_context)(Context, Event) = nullptr;
};

}  // namespace hvd::cuda
