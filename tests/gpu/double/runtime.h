// What the files of the simulated CUDA runtime share.
//
// The runtime has the part of libcudart 13 that PyTorch needs, and takes effect when the double is
// preloaded. Any other function is NVIDIA's own, which finds no usable driver and fails.
#pragma once

#include "control.h"
#include "streams.h"

namespace simgpu::runtime {

// The values of cudaError_t.
using Error = int;
inline constexpr Error kSuccess = 0;
inline constexpr Error kOutOfMemory = 2;
inline constexpr Error kNoDevice = 100;
inline constexpr Error kInvalidDevice = 101;
inline constexpr Error kNotReady = 600;
inline constexpr Error kNotSupported = 801;

// These take the lock for an exported function, and store its error for cudaGetLastError. The body
// sets its argument for a failure that is not the caller's mistake, and so is no violation.
Error call(std::string_view function, const std::function<void(Error&)>& body);
Error call(std::string_view function, const std::function<void()>& body);

// This thread's device. A thread without a context gets that of device 0.
int use_device();
// A null handle is the default stream of this thread's device.
inline Stream& stream_of(void* handle) { return find_any_stream(handle, use_device()); }

}  // namespace simgpu::runtime
