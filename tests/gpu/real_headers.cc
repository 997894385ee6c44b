// Compiles only if our tables, constants and layouts agree with NVIDIA's own cuda.h and nccl.h.
#include CUDA_HEADER
#include <nccl.h>

#include <cstddef>
#include <type_traits>

#include "backends/gpu/cuda_api.h"
#include "backends/gpu/nccl_api.h"

namespace hvd {
namespace {

// Maps one of NVIDIA's types to the type that our function tables use for it.
template <typename Theirs>
struct Ours : std::type_identity<Theirs> {};
template <typename Theirs>
using OursFor = typename Ours<Theirs>::type;

template <typename Theirs>
struct Ours<Theirs*> : std::type_identity<OursFor<Theirs>*> {};
template <typename Result, typename... Parameters>
struct Ours<Result(Parameters...)> : std::type_identity<OursFor<Result>(OursFor<Parameters>...)> {};

#define HVD_STANDS_FOR(ours, theirs)                 \
  template <>                                        \
  struct Ours<theirs> : std::type_identity<ours> {}; \
  static_assert(sizeof(ours) == sizeof(theirs) && alignof(ours) == alignof(theirs))
HVD_STANDS_FOR(int, CUresult);
HVD_STANDS_FOR(int, CUdevice_attribute);
HVD_STANDS_FOR(int, CUpointer_attribute);
HVD_STANDS_FOR(int, CUstreamCaptureMode);
HVD_STANDS_FOR(int, CUstreamCaptureStatus);
HVD_STANDS_FOR(nccl::Result, ncclResult_t);
HVD_STANDS_FOR(nccl::Type, ncclDataType_t);
HVD_STANDS_FOR(nccl::Op, ncclRedOp_t);
HVD_STANDS_FOR(nccl::UniqueId, ncclUniqueId);

// cuda.h renames a function that has a newer version, so a name that is not renamed is current.
#define HVD_QUOTE(symbol) #symbol
#define HVD_QUOTE_EXPANDED(symbol) HVD_QUOTE(symbol)
#define HVD_CHECK(table, member, symbol, name)                                          \
  static_assert(std::is_same_v<decltype(table::member), OursFor<decltype(&(symbol))>>); \
  static_assert(std::string_view(name) == HVD_QUOTE_EXPANDED(symbol));
#define HVD_CHECK_CUDA(member, symbol, ...) HVD_CHECK(cuda::Api, member, symbol, #symbol)
#define HVD_CHECK_NCCL(member, symbol, ...) HVD_CHECK(nccl::Api, member, symbol, #symbol)
HVD_CUDA_FUNCTIONS(HVD_CHECK_CUDA)
HVD_NCCL_FUNCTIONS(HVD_CHECK_NCCL)
#if CUDA_VERSION >= 12050
HVD_CHECK_CUDA(record_context, cuCtxRecordEvent)
#endif

#define HVD_SAME(ours, theirs) static_assert(static_cast<int>(ours) == static_cast<int>(theirs))
HVD_SAME(cuda::kSuccess, CUDA_SUCCESS);
HVD_SAME(cuda::kStubLibrary, CUDA_ERROR_STUB_LIBRARY);
HVD_SAME(cuda::kNotReady, CUDA_ERROR_NOT_READY);
HVD_SAME(cuda::kCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
HVD_SAME(cuda::kStreamNonBlocking, CU_STREAM_NON_BLOCKING);
HVD_SAME(cuda::kEventBlockingSync, CU_EVENT_BLOCKING_SYNC);
HVD_SAME(cuda::kEventDisableTiming, CU_EVENT_DISABLE_TIMING);
HVD_SAME(cuda::kAttributeMemoryPools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED);
HVD_SAME(cuda::kPointerDeviceIndex, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
HVD_SAME(cuda::kNotCapturing, CU_STREAM_CAPTURE_STATUS_NONE);

HVD_SAME(nccl::Result::kSuccess, ncclSuccess);
HVD_SAME(nccl::Result::kSystemError, ncclSystemError);
HVD_SAME(nccl::Result::kRemoteError, ncclRemoteError);
HVD_SAME(nccl::Type::kInt8, ncclInt8);
HVD_SAME(nccl::Type::kUint8, ncclUint8);
HVD_SAME(nccl::Type::kInt32, ncclInt32);
HVD_SAME(nccl::Type::kUint32, ncclUint32);
HVD_SAME(nccl::Type::kInt64, ncclInt64);
HVD_SAME(nccl::Type::kUint64, ncclUint64);
HVD_SAME(nccl::Type::kFloat16, ncclFloat16);
HVD_SAME(nccl::Type::kFloat32, ncclFloat32);
HVD_SAME(nccl::Type::kFloat64, ncclFloat64);
HVD_SAME(nccl::Type::kBfloat16, ncclBfloat16);
HVD_SAME(nccl::Op::kSum, ncclSum);
HVD_SAME(nccl::Op::kProduct, ncclProd);
HVD_SAME(nccl::Op::kMax, ncclMax);
HVD_SAME(nccl::Op::kMin, ncclMin);
HVD_SAME(nccl::Op::kAverage, ncclAvg);
HVD_SAME(nccl::kVersionWithLastError, NCCL_VERSION(2, 13, 0));

// The id is passed by value.
static_assert(std::is_trivially_copyable_v<nccl::UniqueId>);

}  // namespace
}  // namespace hvd
