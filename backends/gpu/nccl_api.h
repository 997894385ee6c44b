// The functions of NCCL that we call, as a table that is filled at run time.
//
// The types are declared here, so that building needs no NCCL. A test compares them with nccl.h.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "backends/gpu/cuda_api.h"

struct ncclComm;  // NOLINT(readability-identifier-naming): NCCL's own opaque type.

namespace hvd::nccl {

using Comm = ncclComm*;

// NOLINTBEGIN(performance-enum-size): as wide as NCCL's own.
enum class Result : int {
  kSuccess = 0,
  kSystemError = 2,
  kRemoteError = 6,
};
enum class Type : int {
  kInt8 = 0,
  kUint8 = 1,
  kInt32 = 2,
  kUint32 = 3,
  kInt64 = 4,
  kUint64 = 5,
  kFloat16 = 6,
  kFloat32 = 7,
  kFloat64 = 8,
  kBfloat16 = 9,
};
enum class Op : int { kSum = 0, kProduct = 1, kMax = 2, kMin = 3, kAverage = 4 };
// NOLINTEND(performance-enum-size)

struct UniqueId {
  std::array<char, 128> bytes{};
};

inline constexpr int kVersionWithLastError = 21300;

// X(member, symbol, result, parameters, the first version that has it, or 0 for all that we accept)
#define HVD_NCCL_FUNCTIONS(X)                                                                      \
  X(get_error_string, ncclGetErrorString, const char*, (Result), 0)                                \
  X(get_last_error, ncclGetLastError, const char*, (Comm), kVersionWithLastError)                  \
  X(get_unique_id, ncclGetUniqueId, Result, (UniqueId*), 0)                                        \
  X(init_rank, ncclCommInitRank, Result, (Comm*, int, UniqueId, int), 0)                           \
  X(get_async_error, ncclCommGetAsyncError, Result, (Comm, Result*), 0)                            \
  X(abort, ncclCommAbort, Result, (Comm), 0)                                                       \
  X(destroy, ncclCommDestroy, Result, (Comm), 0)                                                   \
  X(group_start, ncclGroupStart, Result, (), 0)                                                    \
  X(group_end, ncclGroupEnd, Result, (), 0)                                                        \
  X(allreduce, ncclAllReduce, Result,                                                              \
    (const void*, void*, std::size_t, Type, Op, Comm, cuda::Stream), 0)                            \
  X(reduce, ncclReduce, Result,                                                                    \
    (const void*, void*, std::size_t, Type, Op, int, Comm, cuda::Stream), 0)                       \
  X(reducescatter, ncclReduceScatter, Result,                                                      \
    (const void*, void*, std::size_t, Type, Op, Comm, cuda::Stream), 0)                            \
  X(allgather, ncclAllGather, Result, (const void*, void*, std::size_t, Type, Comm, cuda::Stream), \
    0)                                                                                             \
  X(broadcast, ncclBroadcast, Result,                                                              \
    (const void*, void*, std::size_t, Type, int, Comm, cuda::Stream), 0)                           \
  X(send, ncclSend, Result, (const void*, std::size_t, Type, int, Comm, cuda::Stream), 0)          \
  X(receive, ncclRecv, Result, (void*, std::size_t, Type, int, Comm, cuda::Stream), 0)

struct Api {
  // `library` is from dlopen. Throws an Error if it lacks a function that its version should have.
  static Api load(void* library, int version);

  // Includes NCCL's own description of its latest error, if it has one.
  std::string describe(Result result) const;

  // Null where the version is too old.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define HVD_MEMBER(member, symbol, result, parameters, since) result(*member) parameters = nullptr;
  HVD_NCCL_FUNCTIONS(HVD_MEMBER)
#undef HVD_MEMBER
  int version = 0;
};

}  // namespace hvd::nccl
