// The additional NCCL functions that PyTorch's "nccl" backend calls, built on those of the double.
//
// They are in a separate library, which is preloaded before the double. Roundel opens the double by
// its path, so it cannot come to depend on them.
#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <vector>

#include "backends/gpu/nccl_api.h"
#include "control.h"

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's own names.
namespace hvd::nccl {

using Stream = cuda::Stream;

// The loader finds these in the double.
extern "C" {
SIMGPU_API Result ncclGetUniqueId(UniqueId*);
SIMGPU_API Result ncclCommInitRank(Comm*, int, UniqueId, int);
SIMGPU_API Result ncclGroupStart();
SIMGPU_API Result ncclGroupEnd();
SIMGPU_API Result ncclAllGather(const void*, void*, std::size_t, Type, Comm, Stream);
SIMGPU_API Result ncclBroadcast(const void*, void*, std::size_t, Type, int, Comm, Stream);
SIMGPU_API Result ncclSend(const void*, std::size_t, Type, int, Comm, Stream);
SIMGPU_API Result ncclRecv(void*, std::size_t, Type, int, Comm, Stream);
SIMGPU_API int cudaGetDevice(int*);
}

namespace {

constexpr auto kInvalidArgument = static_cast<Result>(4);
constexpr int kNoColor = -1;

struct Member {
  int rank = 0;
  int size = 0;
  int device = 0;
};

// This table is never destroyed, since PyTorch's threads may still call while the process exits.
struct Members {
  std::mutex mutex;
  std::map<Comm, Member> all;
};
Members& members() {
  static Members& state = *new Members();
  return state;
}

Member member_of(Comm comm) {
  const std::lock_guard lock(members().mutex);
  return members().all.at(comm);
}

Result create(Comm* comm, int size, const UniqueId& id, int rank) {
  const Result result = ncclCommInitRank(comm, size, id, rank);
  if (result != Result::kSuccess) return result;
  Member member{rank, size};
  cudaGetDevice(&member.device);
  const std::lock_guard lock(members().mutex);
  members().all[*comm] = member;
  return result;
}

// Allgathers a value in host memory. The result is empty if the communicator has failed.
template <typename T>
std::vector<T> gather_values(Comm comm, const T& own) {
  const auto [rank, size, device] = member_of(comm);
  std::vector<T> all(size);
  void* stream = simgpu_create_stream(device);
  auto* buffer = static_cast<T*>(simgpu_allocate(device, size * sizeof(T), stream));
  simgpu_write(buffer + rank, &own, sizeof(T), stream);
  const Result result = ncclAllGather(buffer + rank, buffer, sizeof(T), Type::kUint8, comm,
                                      static_cast<Stream>(stream));
  simgpu_read(all.data(), buffer, size * sizeof(T), stream);
  simgpu_free(buffer);
  if (result != Result::kSuccess) all.clear();
  return all;
}

std::size_t size_of(Type type) {
  constexpr std::array<std::size_t, 10> kSizes{1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return kSizes.at(static_cast<std::size_t>(type));
}

}  // namespace

extern "C" {

// The configuration is ignored, so the communicator is always a blocking one.
SIMGPU_API Result ncclCommInitRankConfig(Comm* comm, int size, UniqueId id, int rank) {
  return create(comm, size, id, rank);
}

SIMGPU_API Result ncclCommSplit(Comm parent, int color, int key, Comm* comm) {
  const int own_rank = member_of(parent).rank;
  auto choices = gather_values(parent, std::array{color, key, own_rank});
  if (choices.empty()) return Result::kRemoteError;
  std::erase_if(choices, [&](const auto& choice) { return choice[0] != color; });
  std::ranges::sort(choices);
  const auto rank = std::ranges::find(choices, std::array{color, key, own_rank}) - choices.begin();

  UniqueId id;
  if (color != kNoColor && rank == 0) ncclGetUniqueId(&id);
  const auto ids = gather_values(parent, id);
  if (ids.empty()) return Result::kRemoteError;
  *comm = nullptr;
  if (color == kNoColor) return Result::kSuccess;
  return create(comm, static_cast<int>(choices.size()), ids[choices[0][2]], static_cast<int>(rank));
}

// Nothing is left to flush, as long as the caller has waited for its work.
SIMGPU_API Result ncclCommFinalize(Comm /*comm*/) { return Result::kSuccess; }

SIMGPU_API Result ncclCommCount(Comm comm, int* size) {
  *size = member_of(comm).size;
  return Result::kSuccess;
}

SIMGPU_API Result ncclCommUserRank(Comm comm, int* rank) {
  *rank = member_of(comm).rank;
  return Result::kSuccess;
}

SIMGPU_API Result ncclBcast(void* buffer, std::size_t count, Type type, int root, Comm comm,
                            Stream stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

SIMGPU_API Result ncclAlltoAll(const char* input, char* output, std::size_t count, Type type,
                               Comm comm, Stream stream) {
  const int size = member_of(comm).size;
  ncclGroupStart();
  for (int peer = 0; peer < size; ++peer) {
    const std::size_t offset = peer * count * size_of(type);
    ncclSend(input + offset, count, type, peer, comm, stream);
    ncclRecv(output + offset, count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

SIMGPU_API Result ncclGather(const char* input, char* output, std::size_t count, Type type,
                             int root, Comm comm, Stream stream) {
  const Member member = member_of(comm);
  ncclGroupStart();
  ncclSend(input, count, type, root, comm, stream);
  for (int peer = 0; member.rank == root && peer < member.size; ++peer) {
    ncclRecv(output + (peer * count * size_of(type)), count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

// These fail here, because NVIDIA's library would mistake the double's communicators for its own.
SIMGPU_API Result ncclCommRegister() { return kInvalidArgument; }
SIMGPU_API Result ncclCommShrink() { return kInvalidArgument; }
SIMGPU_API Result ncclCommWindowRegister() { return kInvalidArgument; }
SIMGPU_API Result ncclRedOpCreatePreMulSum() { return kInvalidArgument; }

}  // extern "C"
}  // namespace hvd::nccl
// NOLINTEND(readability-identifier-naming)
